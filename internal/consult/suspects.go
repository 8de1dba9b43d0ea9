package consult

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/fleet"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/plan"
)

// inquiry looks for the GPU holders that may be of a scheduler's ended jobs, though no mark says so.
type inquiry struct {
	*Owner
	// ended are the jobs that are being stopped, and all are those and the rest that are here.
	ended, all []plan.Step
	// id is the job that the user has named, or "" in a sweep.
	id string
	// declared means that the user says that job has ended. Nothing else then reports a failure of its scheduler.
	declared bool
	// holders is as in plan.Sweep.
	holders *job.Snapshot
	// patience is how long such a holder is given to end by itself.
	patience time.Duration
}

// run adds the gaps to the ended jobs, and returns those of the jobs that have no process left.
func (q inquiry) run(ctx context.Context) (gaps []job.Gap) {
	if !q.recognition.usesMarks() || !q.host.Devices.Present() {
		return nil
	}
	snapshot, err := q.scan(ctx)
	if err != nil {
		return []job.Gap{job.NotAsked.Gap("the holders of the GPUs could not be listed: " + err.Error())}
	}
	holders := slices.DeleteFunc(slices.Clone(snapshot.Processes), func(p *job.Process) bool { return !q.isLoose(p) })
	if len(holders) == 0 {
		return nil
	}
	history, err := q.told(ctx, holders)
	ended, live := q.stints(history)
	if len(ended) == 0 && q.declared && err != nil {
		text := fmt.Sprintf("holds a GPU and has no owner, and when %s ran could not be learnt: %v", q.traits.Prefix+q.id, err)
		for _, p := range holders {
			gaps = append(gaps, job.Unproven.About(p, text))
		}
	}
	// Under hidepid a scheduler is asked in case this is its node, and may not even be installed.
	if !q.declared && err != nil && !errors.Is(err, exec.ErrNotFound) {
		text := fmt.Sprintf("holds a GPU, and %s could not say whether an ended job has left it: %v", q.traits.Kind, err)
		for _, p := range holders {
			gaps = append(gaps, job.Remark.About(p, text))
		}
	}
	if len(ended) == 0 {
		return gaps
	}
	brief, cancel := context.WithTimeout(ctx, q.host.DriverTimeout)
	defer cancel()
	devices := attribute.Occupancy(q.host.ReadDevices(brief, false), snapshot, q.host.UID == 0)
	owed := q.Ledger.Owed(q.traits.Identity)
	for _, p := range holders {
		s := attribute.Suspicion{Holder: p, Started: q.Machine.Started(p.ID), Devices: devices, Live: live}
		patience := q.patience
		if beingStopped(p, owed) {
			patience = max(patience, 2*q.host.Policy.Grace) // Its own grace is not known.
		}
		for _, stint := range ended {
			gap, suspect := s.Of(q.traits.Prefix+stint.ID, stint)
			if patience > 0 {
				gap.Until = time.Now().Add(patience)
			}
			if suspect && !q.addTo(stint.ID, gap) {
				gaps = append(gaps, gap)
			}
		}
	}
	return gaps
}

func (q inquiry) scan(ctx context.Context) (*job.Snapshot, error) {
	if q.holders != nil {
		return q.holders, nil
	}
	return q.host.Processes.Scan(ctx, job.Interest{Holders: true, Full: true})
}

// isLoose reports whether p may be using a GPU, and is of no job that is known.
func (q inquiry) isLoose(p *job.Process) bool {
	has := func(step plan.Step) bool {
		spared := slices.ContainsFunc(step.Spared, func(e job.Exempt) bool { return e.ID == p.ID })
		return spared || slices.Contains(step.IDs(), p.ID)
	}
	ofUser := q.terms.Users.Take(p) && p.PPID != q.host.Self.PID
	return attribute.MayUseGPU(p) && ofUser && !slices.ContainsFunc(q.all, has) &&
		attribute.Ownerless(p, q.Machine.Launchers(), q.recognition.marks.Parent)
}

// beingStopped reports whether another quench has begun to stop a process, whose labelled parent may have died by now.
func beingStopped(p *job.Process, owed []job.StopRecord) bool {
	lists := func(r job.StopRecord) bool { return slices.Contains(r.Members, p.ID) }
	return p.Tag.Adopted() || slices.ContainsFunc(owed, lists)
}

func (q inquiry) addTo(id string, gap job.Gap) (added bool) {
	i := slices.IndexFunc(q.ended, func(step plan.Step) bool { return step.Subject.Owner.ID == id })
	if i >= 0 {
		q.ended[i].Doubts = append(slices.Clip(q.ended[i].Doubts), gap)
	}
	return i >= 0
}

// stints describes the jobs by their processes, and by their scheduler's word where that is to be had.
func (q inquiry) stints(history []job.Stint) (ended, live []job.Stint) {
	for _, step := range q.all {
		isIt := func(other plan.Step) bool { return other.ID == step.ID }
		switch {
		case len(step.Subject.Processes) == 0:
		case slices.ContainsFunc(q.ended, isIt):
			ended = append(ended, q.stintOf(step))
		case step.Empty(): // Only a daemon is left of it.
		// Without a labelled process, its GPUs are not known.
		case slices.ContainsFunc(step.Subject.Processes, q.recognition.marks.Labelled):
			live = append(live, q.stintOf(step))
		}
	}
	for _, told := range history {
		sameJob := func(s job.Stint) bool { return s.ID == told.ID }
		i := slices.IndexFunc(ended, sameJob)
		given := told.Env.Get(job.GPUsVar)
		if i >= 0 {
			ended[i] = ended[i].Handed(given)
		}
		switch {
		case i >= 0 && !told.From.IsZero() && told.From.Before(ended[i].From):
			ended[i].From = told.From
		case i < 0 && !slices.ContainsFunc(live, sameJob) && (q.id != "" || !told.To.IsZero()):
			ended = append(ended, told.Handed(given))
		}
	}
	return ended, live
}

// told returns what the scheduler says of the job that was named, or of the jobs that were here lately.
func (q inquiry) told(ctx context.Context, holders []*job.Process) (stints []job.Stint, err error) {
	historian, remembers := q.authority.(job.Historian)
	switch {
	case !remembers:
	case q.id == "":
		stints, err = q.recentStints(ctx, holders)
	default:
		brief, cancel := context.WithTimeout(ctx, answerLimit)
		defer cancel()
		stints, err = historian.Stints(brief, q.id, nil)
	}
	hasThisNode := q.nodeFinder(ctx)
	elsewhere := func(s job.Stint) bool { return s.Earlier || s.Nodes != "" && !hasThisNode(s.Nodes) }
	return slices.DeleteFunc(stints, elsewhere), err
}

// nodeFinder returns a test of whether a scheduler's list of nodes has this one. However
// many lists are tested, the scheduler is asked at most once for its own names.
func (o *Owner) nodeFinder(ctx context.Context) func(list string) bool {
	names := sync.OnceValue(func() []string {
		namer, renames := o.authority.(job.NodeNamer)
		if !renames {
			return nil
		}
		brief, cancel := context.WithTimeout(ctx, answerLimit)
		defer cancel()
		return namer.NodeNames(brief)
	})
	byHostName := func(host string) bool { return len(o.Fleet.Others([]string{host})) == 0 }
	byOwnName := func(host string) bool { return slices.Contains(names(), host) }
	return func(list string) bool {
		hosts, _ := fleet.Expand(list) // What cannot be read names no node.
		return slices.ContainsFunc(hosts, byHostName) || slices.ContainsFunc(hosts, byOwnName) || o.startedAs(ctx, hosts)
	}
}

// startedAs reports whether root has given the scheduler's daemon here one of these names, as by `slurmd -N n1`.
func (o *Owner) startedAs(ctx context.Context, names []string) bool {
	daemons, err := o.Machine.scanDaemons(ctx)
	if err != nil {
		return false
	}
	return slices.ContainsFunc(daemons.Processes, func(p *job.Process) bool {
		given := func(name string) bool { return slices.Contains(p.Args, name) }
		return p.UID == 0 && slices.Contains(o.traits.NodeDaemons, p.Comm) && slices.ContainsFunc(names, given)
	})
}

func (q inquiry) stintOf(step plan.Step) job.Stint {
	s := job.Stint{ID: step.Subject.Owner.ID, UID: step.UID, From: step.Started}
	s = q.recognition.marks.WithGPUs(s, step.Subject.Processes)
	if began := step.Answer.Began; !began.IsZero() && began.Before(s.From) {
		s.From = began
	}
	if step.Verdict == job.Ended && !step.Answer.Closing && !step.Answer.EndedAt.IsZero() {
		const shutdown = time.Minute // A job may start a process on its way out.
		s.To = step.Answer.EndedAt.Add(shutdown)
	}
	return s
}

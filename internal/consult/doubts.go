package consult

import (
	"errors"
	"fmt"
	"slices"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/plan"
)

// doubts returns what may keep a named cancel from covering its whole job. all are
// the authority's jobs here, and named are those of them that the request stands for.
func (o *Owner) doubts(r *plan.Request, all, named []plan.Step, s plan.Survey, order plan.Order) []job.Gap {
	// A process that may be the job's makes a cancel unverified only if nothing else of the job
	// was found, or if it is a likely culprit.
	found := len(named) > 0
	unproven := job.Unproven
	if found {
		unproven = job.Remark
	}
	name := o.traits.Prefix + r.ID
	var gaps []job.Gap
	for _, step := range all {
		kind := unproven
		mayHaveLeftIt := func(other plan.Step) bool { return judge.MayHaveLeft(other.Job, step.Job) }
		if slices.ContainsFunc(named, mayHaveLeftIt) && o.usesGPU(step) {
			kind = job.Unproven
		}
		gaps = append(gaps, nameless(step, kind)...)
	}
	gaps = append(gaps, o.excluded(r.ID, s, unproven)...)
	if o.traits.ByName {
		gaps = append(gaps, s.Snapshot.Gaps...)
	}
	if _, hasBoard := o.authority.(job.Board); !found && (!hasBoard || order.DryRun || order.InFleet) {
		gaps = append(gaps, o.unmatched(r.ID)...)
	}
	if r.Resolution.OutOfReach {
		const text = "the workers of %s run under another account, and cannot be seen; root can verify it with: quench sweep"
		gaps = append(gaps, job.NotAsked.Gap(fmt.Sprintf(text, name)))
	}
	for _, id := range r.Resolution.Proxied {
		const text = "%s has its work run as another job, which was not verified; cancel that one too, where it runs"
		gaps = append(gaps, job.NotAsked.Gap(fmt.Sprintf(text, o.traits.Prefix+id)))
	}
	if r.Resolution.Released && !order.InFleet {
		gaps = append(gaps, judge.ReleasedNodes(name))
	}
	switch others := o.otherNodes(r.Resolution); {
	case order.InFleet:
	case len(others) > 0:
		const text = "%s also has %d other node(s), such as %s, where nothing was verified; --all-nodes covers them"
		gaps = append(gaps, job.NotAsked.Gap(fmt.Sprintf(text, name, len(others), others[0])))
	case r.Resolution.Occupied && !found && o.host.UID != 0:
		gaps = append(gaps, judge.OutOfSight(name))
	}
	switch {
	case r.Err == nil || errors.Is(r.Err, job.ErrNoSuchJob):
	case order.DryRun:
		gaps = append(gaps, job.StepFailed.Gap(r.Err.Error()))
	case o.traits.Scheduler:
		gaps = append(gaps, job.NotAsked.Gap(fmt.Sprintf("the tasks and nodes of %s are not known: %v", name, r.Err)))
	}
	return gaps
}

// sparedHolders names what keeps a GPU beneath a daemon of a scheduler's job. The scheduler's
// own cancel comes before the stop's first look, and may end all that ties that daemon to the job.
func (o *Owner) sparedHolders(step plan.Step) (gaps []job.Gap) {
	if !o.traits.Scheduler {
		return nil
	}
	for _, p := range step.Spared {
		if gap, holds := attribute.SparedHolder(p); holds {
			gaps = append(gaps, gap)
		}
	}
	return gaps
}

// otherNodes returns a job's nodes without this one, by whichever name.
func (o *Owner) otherNodes(r job.Resolution) []string {
	return slices.DeleteFunc(o.Fleet.Others(r.Nodes), func(node string) bool { return slices.Contains(r.Local, node) })
}

// nameless points out a job that has lost its id, as HTCondor's do with
// their scratch folder. It may be the one that was meant.
// The doubt stands for as long as any of its processes lives.
func nameless(step plan.Step, kind job.GapKind) (gaps []job.Gap) {
	if !step.Subject.Nameless {
		return nil
	}
	text := fmt.Sprintf("%s has lost its job's id and may be of this one; see: quench show %s", step.ID, job.ShellQuote(step.ID))
	for _, p := range step.Subject.Processes {
		gaps = append(gaps, job.Gap{Kind: kind, Process: p, Text: text})
	}
	return gaps
}

// underAnotherID points out what may be a job of which nothing has been found by the id that was declared.
// That id may name a part of a job that has none, as Grid Engine's 7.undefined does.
func (o *Owner) underAnotherID(all []plan.Step, id string) (gaps []job.Gap) {
	for _, step := range all {
		if step.Subject.Nameless && o.usesGPU(step) {
			gaps = append(gaps, nameless(step, job.Unproven)...)
		}
		if job.PartOf(id, step.Job.Owner.ID) {
			const text = "no job here has that id, but %s has processes; if that has ended, declare it by that name"
			gaps = append(gaps, job.Unproven.Gap(fmt.Sprintf(text, step.ID)))
		}
	}
	return gaps
}

// excluded points out the processes that have the id, but that are left out.
func (o *Owner) excluded(id string, s plan.Survey, kind job.GapKind) (gaps []job.Gap) {
	if !o.traits.Configured {
		return nil
	}
	found, _ := o.recognition.Recognise(s.Snapshot)
	for _, p := range s.Snapshot.Processes {
		r := found[p.PID]
		leftOut := len(r.Evidence) == 0 || !o.terms.Users.Take(p)
		if r.Key == o.traits.KeyOf(id) && leftOut && !slices.Contains(s.Caller.All(), p.ID) {
			text := "has that id, but was left out by --program or as another user's; see --user, or use --pid"
			if p.Tag.Keeper() && o.terms.Users.Take(p) {
				text = "keeps a run whose command has that id; to end that run, cancel it by its name"
			} else if attribute.InTeardown(p, o.Machine.Read) {
				text = "has that id, but is a part of a teardown that is still running; cancel again when that has ended"
			}
			gaps = append(gaps, kind.About(p, text))
		}
	}
	return gaps
}

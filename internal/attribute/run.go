package attribute

import (
	"fmt"
	"maps"
	"slices"

	"github.com/quench-run/quench/internal/job"
)

// RunRule selects the processes of one quench run, by every layer it has.
type RunRule struct {
	// Run needs no more than an id, and not even that if Tag is set.
	Run job.Run
	Tag job.Tag
	// MarkerOnly means that the run's processes here may have nothing but its marker.
	MarkerOnly bool
	// Launchers may have been handed the marker with a job that the run submitted.
	Launchers []job.Launcher
	// GoneAt is when the run was seen to be gone, in ticks since boot, or 0.
	GoneAt uint64
	// outlived means that a member from before that time has been found all the same.
	outlived bool
}

// Interest implements Rule.
func (r RunRule) Interest() job.Interest {
	want := job.Interest{
		PIDs: []int{r.Run.Supervisor.PID, r.Run.Main.PID},
		Tags: []job.Tag{r.Tag},
	}
	if r.Run.ID != "" {
		for _, variable := range append(job.MarkerVars(), job.OriginVar) {
			want.Env = append(want.Env, variable+"="+string(r.Run.ID))
		}
	}
	if r.Run.Cgroup != "" {
		want.Cgroups = []string{r.Run.Cgroup}
	}
	if r.Run.TrackGID != nil {
		want.GIDs = []int{*r.Run.TrackGID}
	}
	if r.Run.AccountUID != nil {
		want.UIDs = []int{*r.Run.AccountUID}
	}
	return want
}

// Test implements Rule.
func (r RunRule) Test(p *job.Process) Finding {
	if p.ID == r.Run.Supervisor {
		// Once the run is over, what its supervisor has adopted is what its stop has spared.
		if slices.Contains(r.Run.Layers, job.LayerSubreaper) && !r.Run.Closed {
			return Finding{Standing: Reaper}
		}
		return Finding{Standing: Overseer}
	}
	if p.ID == r.Run.Guard {
		return Finding{Standing: Foreign}
	}
	var evidence []job.Evidence
	note := func(holds bool, kind job.Evidence) {
		if holds {
			evidence = append(evidence, kind)
		}
	}
	// A job can fake or drop a tag or a marker, but not its group or account.
	note(r.Run.TrackGID != nil && slices.Contains(p.Groups, *r.Run.TrackGID), job.ByGID)
	note(r.Run.AccountUID != nil && p.UID == *r.Run.AccountUID, job.ByAccount)
	note(p.Tag == r.Tag, job.ByTag)
	note(r.guardsInnerRun(p), job.ByMarker)
	if len(evidence) == 0 {
		if p.Tag.Run() == r.Tag || p.Tag.Role() == job.RoleHook || p.Env.Get(job.HookVar) != "" {
			return Finding{Standing: Foreign}
		}
		if r.ofAnotherRun(p) {
			return Finding{Standing: Foreign, Reason: "belongs to another run"}
		}
	}
	note(r.Run.ID != "" && p.Marker() == r.Run.ID, job.ByMarker)
	note(slices.Contains(p.RunCgroups, r.Run.Cgroup), job.ByCgroup)
	note(p.ID == r.Run.Main && len(evidence) == 0, job.ByPID)

	f := claimed(evidence...)
	f.Main = p.ID == r.Run.Main
	if f.Standing != Claimed || f.Main {
		return f
	}
	f.Windowed = (p.Tag == r.Tag || p.Tag.Keeper()) && r.origin(p).InAnotherWindow(p.Env)
	if !onlyLabels(evidence) {
		return f
	}
	if reason := r.submitted(p); reason != "" {
		return Finding{Standing: Doubtful, Why: job.Separate, Reason: reason}
	}
	// In the user's own container, the job may run as one of their subordinate ids.
	subordinate := p.Tag == r.Tag && job.Users{UID: r.Run.UID}.Take(p)
	if p.UID != job.NoUID && p.UID != r.Run.UID && !subordinate {
		return Finding{Standing: Doubtful, Why: r.borrower(p), Reason: BorrowedLabel}
	}
	if r.typedAfterwards(p, evidence) {
		f = bystander("started in a tmux or screen window after the run had gone, and only has its variable")
		// It may also be a rank whose command was waiting in that window, or the orphan of an older member.
		if MayUseGPU(p) || r.outlived {
			f.Why = job.Suspect
		}
	}
	return f
}

// typedAfterwards reports whether p may have its marker from a window that has kept it since the run.
// MPI forwards the variables of the run's own window to ranks, which have no terminal.
func (r RunRule) typedAfterwards(p *job.Process, evidence []job.Evidence) bool {
	inWindow := len(job.WindowOf(p.Env)) > 0 && (p.Terminal || r.origin(p).InAnotherWindow(p.Env))
	return r.GoneAt != 0 && p.Start > r.GoneAt && inWindow && slices.Equal(evidence, []job.Evidence{job.ByMarker})
}

// learnOutlived notes that a run has a member from before its GoneAt, as on a node that its stop has never asked.
// It reports whether that is news.
func (w *walk) learnOutlived() bool {
	run, _ := w.rule.(RunRule)
	if run.GoneAt == 0 || run.outlived {
		return false
	}
	isOlder := func(m job.Member) bool { return m.Start <= run.GoneAt }
	if !slices.ContainsFunc(slices.AppendSeq(slices.Clip(w.found.Members), maps.Values(w.Known)), isOlder) {
		return false
	}
	run.outlived = true
	w.rule = run
	return true
}

// borrower says how much doubt another user's process with the run's label casts. A stranger
// must not be able to spoil a run's outcome. Only with root's help can a job change its user.
func (r RunRule) borrower(p *job.Process) job.Exemption {
	adoptsAll := r.Run.Supervisor.PID != 0 && slices.Contains(r.Run.Layers, job.LayerSubreaper)
	confined := r.Run.UID == 0 && slices.Contains(r.Run.Layers, job.LayerCgroup)
	verified := r.Run.Closed && r.Run.Receipt != nil && r.Run.Receipt.Outcome == job.Gone
	if adoptsAll || confined || verified || p.UID != 0 && r.Run.UID != 0 {
		return job.Bystander
	}
	return job.Suspect
}

// guardsInnerRun reports whether p is the guard of a foreground run that began inside
// this one. Once its supervisor has died, nothing else may tie that run to this.
func (r RunRule) guardsInnerRun(p *job.Process) bool {
	inherited := job.Origin(p.Env.Get(job.OriginVar))
	return p.Tag.Role() == job.RoleGuard && p.Tag.Run() != r.Tag && inherited != "" && inherited.Run() == r.Run.ID
}

// origin returns where the run began, as p or the record tells.
func (r RunRule) origin(p *job.Process) job.Origin {
	if told := job.Origin(p.Env.Get(job.OriginVar)); told != "" && told.Run() == r.Run.ID {
		return told
	}
	return r.Run.Origin
}

// submitted returns why p is in a scheduler's job or epilog that has only inherited the
// marker, or "". No scheduler passes the tag on.
func (r RunRule) submitted(p *job.Process) string {
	if p.Tag == r.Tag {
		return ""
	}
	origin := r.origin(p)
	for _, l := range r.Launchers {
		if origin.Differs(p.Env, l.Variable) {
			return fmt.Sprintf("belongs to a %s job that was submitted from inside the run", l.Kind)
		}
		if l.Epilog != "" && p.Env.Get(l.ScriptVariable) == l.Epilog && origin.Differs(p.Env, l.ScriptVariable) {
			return fmt.Sprintf("is an epilog that %s has started", l.Kind)
		}
	}
	return ""
}

// ofAnotherRun is false for the supervisor of a foreground run inside this
// one: selecting it cancels that run too.
func (r RunRule) ofAnotherRun(p *job.Process) bool {
	if p.Tag.OfRun() && p.Tag.Role() != job.RoleSupervisor {
		return true
	}
	marker := p.Marker()
	return marker != "" && marker != r.Run.ID && marker.Tag() != r.Tag
}

package attribute

import (
	"slices"

	"github.com/quench-run/quench/internal/job"
)

// A run that a selection matches is cancelled whole. That spares its detached runs and its
// shared daemons, so the selection still has to look for other runs there.

// outlivesRun reports whether p supervises another run, which the cancel of the one around it spares.
func (w *walk) outlivesRun(p *job.Process, from heritage) bool {
	return p.Tag.Role() == job.RoleDetached || from.shelter != nil && p.Tag.Keeper() && !w.delegated(p)
}

// withinRun passes over a process of such a run, and says what its children inherit.
func (w *walk) withinRun(p *job.Process, from heritage) heritage {
	if from.shelter == nil && !w.IncludeShared && SharedDaemon(p, w.Daemons) {
		w.runsServers = job.Union(w.runsServers, []job.ID{p.ID})
		from.shelter = beneathDaemon(p).shelter
	}
	from.anothers = from.anothers || !p.Tag.Keeper() && w.rule.Test(p).Standing == Foreign
	if from.shelter == nil && !from.anothers && !p.Tag.Keeper() && p.Tag.Role() != job.RoleHook {
		w.found.Inside = append(w.found.Inside, job.InRun{Process: p, Run: *from.run})
	}
	return from
}

// spareAnothersRun spares a run that a row's job has started, if another row's job is in it. Whatever else
// is in that run may be the first row's, but ending its main process would end all of it.
func (w *walk) spareAnothersRun(keeper *job.Process) (spared bool) {
	rule, ofOwner := w.rule.(OwnerRule)
	if !ofOwner || OfScheduler(rule) || rule.Test(keeper).Standing == Claimed {
		return false
	}
	ofAnother := func(p *job.Process) bool { return rule.Test(p).Standing == Foreign }
	isOurs := func(p *job.Process) bool { return rule.Test(p).Standing == Claimed }
	// Podman's helpers lose their parent, and go with the container that they serve.
	mayBeOurs := func(top *job.Process) bool {
		work := []*job.Process{top}
		if ServesContainer(top) {
			work = w.snapshot.Children(top)
		}
		return !ofAnother(top) && slices.ContainsFunc(work, func(p *job.Process) bool { return !ofAnother(p) })
	}
	tops := w.topsOfRun(keeper)
	switch {
	case slices.ContainsFunc(tops, isOurs) || !slices.ContainsFunc(w.snapshot.Beneath(tops).Processes, ofAnother):
		return false
	case slices.ContainsFunc(tops, mayBeOurs):
		w.spare(keeper, job.Suspect, "supervises a run that has another row's job, and may have a part of this one")
	default:
		w.spare(keeper, job.Separate, "supervises another row's job")
	}
	return true
}

// topsOfRun returns a supervisor's children, with those of the supervisors among them in their place.
func (w *walk) topsOfRun(keeper *job.Process) (tops []*job.Process) {
	for _, child := range w.snapshot.Children(keeper) {
		if child.Tag.Keeper() {
			tops = append(tops, w.topsOfRun(child)...)
		} else {
			tops = append(tops, child)
		}
	}
	return tops
}

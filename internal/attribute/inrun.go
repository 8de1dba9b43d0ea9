package attribute

import "github.com/quench-run/quench/internal/job"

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
	return from
}

package runs

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/records"
)

// debrisAge is far longer than any step between two writes of a live quench.
const debrisAge = 10 * time.Second

// Tidy implements plan.Tidier. It clears what killed quenches have left of their runs.
func (o *Owner) Tidy(ctx context.Context) {
	o.tidyCgroups(ctx)
	// Whatever uses the folder next will warn of a failure.
	_ = o.host.Store.Tidy(func(id job.RunID, since time.Time) bool {
		return time.Since(since) > debrisAge && !o.nameHeld(id)
	})
}

func (o *Owner) nameHeld(id job.RunID) bool {
	return o.host.Keepers.Listens(o.host.Address(o.host.UID, job.NameHash(id.Name())))
}

// tidyCgroups removes the cgroups of runs whose quench died while starting, which
// no record names. A cgroup's age cannot be read, so a run that is only just
// starting is told by its supervisor, in a look that follows the listing.
func (o *Owner) tidyCgroups(ctx context.Context) {
	dirs := o.host.Cgroups.Beneath()
	if len(dirs) == 0 {
		return
	}
	open, _ := o.host.Store.Index(records.Query{})
	maps.DeleteFunc(dirs, func(id job.RunID, _ string) bool { return slices.Contains(open, id) || o.nameHeld(id) })
	if len(dirs) == 0 {
		return
	}
	snapshot, err := o.host.Processes.Scan(ctx, job.Interest{AnyTag: true})
	if err != nil || !snapshot.Complete() {
		return
	}
	for id, dir := range dirs {
		if !slices.ContainsFunc(snapshot.Processes, func(p *job.Process) bool { return p.Tag.Run() == id.Tag() }) {
			o.host.Cgroups.RemoveEmpty(dir)
		}
	}
}

package engine

import (
	"maps"
	"os"
	"time"

	"github.com/quench-run/quench/internal/cgroup"
	"github.com/quench-run/quench/internal/job"
)

// debrisAge is far longer than any step between two writes of a live quench.
const debrisAge = 10 * time.Second

func (e *Engine) prune() { _ = e.store.Prune(e.Keep) } // whatever uses the folder next will warn

// tidy clears what killed quenches have left of runs that are not among jobs.
func (e *Engine) tidy(jobs []*found) {
	live := map[job.RunID]bool{}
	for _, f := range jobs {
		if f.run != nil {
			live[job.RunID(f.run.id())] = true
		}
	}
	e.tidyCgroups(live)
	// Whatever uses the folder next will warn.
	_ = e.store.Tidy(func(id job.RunID, since time.Time) bool { return !live[id] && time.Since(since) > debrisAge })
}

// tidyCgroups removes the cgroups of runs whose quench died while starting, which
// no record names. A cgroup's age cannot be read, so a run that is only just
// starting is told by its supervisor's tag, in a scan that follows the listing.
func (e *Engine) tidyCgroups(live map[job.RunID]bool) {
	dirs := cgroup.Beneath()
	if maps.DeleteFunc(dirs, func(id job.RunID, _ string) bool { return live[id] }); len(dirs) == 0 {
		return
	}
	snapshot, err := e.table.Scan(job.Interest{AnyTag: true})
	if err != nil {
		return
	}
	tagged := map[job.Tag]bool{}
	for _, p := range snapshot.Processes {
		tagged[p.Tag.Run()] = true
	}
	for id, dir := range dirs {
		if !tagged[id.Tag()] {
			_ = os.Remove(dir) // the kernel refuses one in use
		}
	}
}

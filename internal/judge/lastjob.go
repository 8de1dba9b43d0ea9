package judge

import "github.com/quench-run/quench/internal/job"

// Presence is what the processes on a node show of one scheduler's job.
type Presence struct {
	ID string
	// HasMembers is false if only daemons are left. Launched means that one which the scheduler has started is.
	HasMembers, Launched bool
}

// IsLastJob reports whether a job is among a user's jobs on a node, and none of the others goes on. An allocation
// may have no process, and an ended job may have leftovers, so the scheduler's word comes before the processes'.
func IsLastJob(id string, seen []Presence, told []job.Stint) (last bool) {
	goesOn, launched := map[string]bool{}, map[string]bool{}
	for _, p := range seen {
		goesOn[p.ID] = goesOn[p.ID] || p.HasMembers
		launched[p.ID] = launched[p.ID] || p.Launched
	}
	for _, s := range told {
		goesOn[s.ID] = s.Running() || launched[s.ID]
	}
	for other, live := range goesOn {
		if live && !job.PartOf(other, id) {
			return false
		}
		last = last || job.PartOf(other, id)
	}
	return last
}

package attribute

import (
	"slices"

	"github.com/quench-run/quench/internal/job"
)

// FillsGroup reports whether a process group has members of a job and no other process.
// The snapshot must be of a scan that has asked for that group.
func FillsGroup(m job.Membership, snapshot *job.Snapshot, group int) bool {
	members := map[job.ID]bool{}
	for _, member := range m.Members {
		if member.PGID == group {
			members[member.ID] = true
		}
	}
	stranger := func(p *job.Process) bool { return p.PGID == group && !members[p.ID] }
	unseen := len(snapshot.Unread) > 0 || snapshot.Failure() != nil
	return len(members) > 0 && !unseen && !slices.ContainsFunc(snapshot.Processes, stranger)
}

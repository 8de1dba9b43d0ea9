package attribute

import (
	"iter"

	"github.com/quench-run/quench/internal/job"
)

// Ancestors yields p's parent, then that one's, and so on. parentOf returns nil for a parent that cannot be seen.
func Ancestors(p *job.Process, parentOf func(*job.Process) *job.Process) iter.Seq[*job.Process] {
	return func(yield func(*job.Process) bool) {
		for child := p; ; {
			parent := parentOf(child)
			// A parent that is younger than its child has been given a dead one's PID.
			if parent == nil || parent.Start > child.Start || !yield(parent) {
				return
			}
			child = parent
		}
	}
}

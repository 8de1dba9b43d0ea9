package job

import "iter"

// Ancestors yields p's parent, then that one's, and so on. parentOf returns nil for a parent that cannot be seen.
func (p *Process) Ancestors(parentOf func(*Process) *Process) iter.Seq[*Process] {
	return func(yield func(*Process) bool) {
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

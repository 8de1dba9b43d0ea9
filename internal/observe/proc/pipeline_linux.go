package proc

import (
	"os"

	"github.com/quench-run/quench/internal/job"
)

// Pipeline returns the processes that read this one's output or feed its
// input, directly or through other stages. A process that merely writes to
// the same pipe, as a script's background job does, is not among them.
func (t *Table) Pipeline() []job.ID {
	type streams struct{ in, out, err string }
	read := func(r *reader, pid int) streams {
		return streams{r.link(at(pid, "fd/0")), r.link(at(pid, "fd/1")), r.link(at(pid, "fd/2"))}
	}
	r := t.reader()
	self := read(r, os.Getpid())
	r.release()
	if !job.IsPipe(self.in) && !job.IsPipe(self.out) && !job.IsPipe(self.err) {
		return nil
	}
	pids, _ := t.list() // a failure here fails the scan too
	all, _ := each(t, pids, read)

	var stages []job.ID
	follow := func(joined func(from, to streams) bool) {
		seen := map[int]bool{os.Getpid(): true}
		for queue := []streams{self}; len(queue) > 0; queue = queue[1:] {
			for i, other := range all {
				if !seen[pids[i]] && joined(queue[0], other) {
					seen[pids[i]] = true
					queue = append(queue, other)
					if id, ok := t.Identify(pids[i]); ok {
						stages = append(stages, id)
					}
				}
			}
		}
	}
	follow(func(from, to streams) bool { return job.IsPipe(to.in) && (to.in == from.out || to.in == from.err) })
	follow(func(from, to streams) bool { return job.IsPipe(from.in) && to.out == from.in })
	return stages
}

package proc

import (
	"cmp"
	"fmt"
	"os"

	"github.com/quench-run/quench/internal/job"
)

// streams are the targets of a process's descriptors 0 to 2.
type streams struct {
	in, out, err string
	failure      error
}

func readStreamsOf(r *reader, pid int) streams {
	r.failure = nil
	p := job.Process{ID: job.ID{PID: pid}}
	r.readStreams(&p)
	return streams{p.Stdin, p.Stdout, p.Stderr, r.failure}
}

// Pipeline returns the processes that read this one's output, and those that
// feed its input, directly or through other stages. A process that merely writes
// to the same pipe as this one, as a script's background job does, is neither.
func (t *Table) Pipeline() (readers, feeders []job.ID, err error) {
	r := t.reader()
	self := readStreamsOf(r, os.Getpid())
	r.release()
	if self.failure != nil || !job.IsPipe(self.in) && !job.IsPipe(self.out) && !job.IsPipe(self.err) {
		return nil, nil, self.failure
	}
	pids, err := t.list()
	all, _ := each(t, pids, readStreamsOf)
	for _, other := range all {
		err = cmp.Or(err, other.failure)
	}
	follow := func(joined func(from, to streams) bool) (stages []job.ID) {
		seen := map[int]bool{os.Getpid(): true}
		for queue := []streams{self}; len(queue) > 0; queue = queue[1:] {
			for i, other := range all {
				if seen[pids[i]] || !joined(queue[0], other) {
					continue
				}
				seen[pids[i]] = true
				queue = append(queue, other)
				id, liveness := t.Identify(pids[i])
				stages = append(stages, id)
				if liveness == job.Uncertain {
					err = fmt.Errorf("pid %d is in this quench's pipeline, and could not be read", id.PID)
				}
			}
		}
		return stages
	}
	readers = follow(func(from, to streams) bool {
		return job.IsPipe(to.in) && (to.in == from.out || to.in == from.err)
	})
	feeders = follow(func(from, to streams) bool { return job.IsPipe(from.in) && to.out == from.in })
	return readers, feeders, err
}

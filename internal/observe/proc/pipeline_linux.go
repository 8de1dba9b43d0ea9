package proc

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"time"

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

func (s streams) piped() bool { return job.IsPipe(s.in) || job.IsPipe(s.out) || job.IsPipe(s.err) }

func (t *Table) ownStreams() streams {
	r := t.reader()
	defer r.release()
	return readStreamsOf(r, os.Getpid())
}

// AwaitPipeline gives a shell the time to start the other stages of this process's pipeline. On a
// busy machine they may begin late, and until they have their pipes they look like any other process.
func (t *Table) AwaitPipeline() {
	if !t.ownStreams().piped() {
		return
	}
	shell := t.nearestShell()
	for deadline := time.Now().Add(time.Second); shell != nil && t.isForking(shell) && time.Now().Before(deadline); {
		time.Sleep(time.Millisecond)
	}
}

// nearestShell returns the first shell among this process's ancestors, or nil.
func (t *Table) nearestShell() *job.Process {
	ancestors, _ := t.Ancestors() // The stop reads them again, and reports a failure.
	for _, id := range ancestors {
		if found, _ := t.ReadAll([]int{id.PID}, job.Interest{}); found[id.PID] != nil && found[id.PID].IsShell() {
			return found[id.PID]
		}
	}
	return nil
}

// isForking reports whether a shell is at work, or one of its forks that has not run a program.
func (t *Table) isForking(shell *job.Process) bool {
	r := t.reader()
	defer r.release()
	busy := func(pid int) bool {
		s, ok := r.stat(pid)
		return ok && (s.state == 'R' || s.state == 'D') && (pid == shell.PID || s.flags&flagForked != 0)
	}
	return busy(shell.PID) || slices.ContainsFunc(r.children(shell), busy)
}

// Pipeline returns the processes that read this one's output, and those that
// feed its input, directly or through other stages. A process that merely writes
// to the same pipe as this one, as a script's background job does, is neither.
func (t *Table) Pipeline() (readers, feeders []job.ID, err error) {
	self := t.ownStreams()
	if self.failure != nil || !self.piped() {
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

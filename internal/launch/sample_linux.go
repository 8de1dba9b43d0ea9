package launch

import (
	"context"
	"os"
	"reflect"
	"time"

	"golang.org/x/sys/unix"

	"github.com/quench-run/quench/internal/job"
)

const (
	// Samples start this close together after a job has opened a device, and drift this far apart.
	firstSample, lastSample = 250 * time.Millisecond, time.Minute
	// After a look, the sampler rests for so many times as long as that took, within these bounds.
	// Any program's open of a device wakes it, and a monitor may open one all the time.
	restFactor          = 20
	leastRest, mostRest = 50 * time.Millisecond, time.Second
)

// sampleGPU notes what the job holds, until stop is closed. It looks whenever a device is
// opened, and otherwise ever more rarely. On a machine with no accelerator it wakes once.
func (k *keeper) sampleGPU(ctx context.Context, stop <-chan struct{}) {
	sleep := func(length time.Duration) (stopped bool) {
		select {
		case <-stop:
			return true
		case <-time.After(length):
			return false
		}
	}
	// A run that is over at once is spared the watch, which takes longer to close than that.
	if sleep(leastRest) || !k.HasGPUs() {
		return
	}
	opens, end := watchOpens(k.GPUNodes())
	defer end()
	pause, next := firstSample, time.Now()
	for {
		began := time.Now()
		due := !began.Before(next)
		if k.sampleOnce(ctx, due) {
			pause = firstSample
			next = time.Now().Add(pause)
		} else if due {
			pause = min(2*pause, lastSample)
			next = time.Now().Add(pause)
		}
		if sleep(min(max(restFactor*time.Since(began), leastRest), mostRest, time.Until(next))) {
			return
		}
		select {
		case <-stop:
			return
		case <-opens:
		case <-time.After(time.Until(next)):
		}
	}
}

func (k *keeper) sampleOnce(ctx context.Context, due bool) (opened bool) {
	run := k.current()
	return k.SampleGPU(ctx, run, due, func(claim *job.GPUClaim) {
		k.mu.Lock()
		defer k.mu.Unlock()
		if k.run.Ending == nil && k.run.Attempt == run.Attempt && !reflect.DeepEqual(claim, k.run.GPU) {
			k.run.GPU = claim
			k.publish()
		}
	})
}

// watchOpens returns a channel that has a value whenever one of these nodes may have been
// opened since the last was taken. A user has only so many inotify instances, so where
// there is none to be had, the channel ticks instead.
func watchOpens(nodes []string) (opens <-chan time.Time, end func()) {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		ticker := time.NewTicker(mostRest)
		return ticker.C, ticker.Stop
	}
	// A container's nodes are mounted one by one, so a watch of their folder would miss them.
	for _, node := range nodes {
		_, _ = unix.InotifyAddWatch(fd, node, unix.IN_OPEN) // A node that is missing or closed cannot be opened.
	}
	events := os.NewFile(uintptr(fd), "inotify")
	opened := make(chan time.Time, 1)
	go func() {
		buffer := make([]byte, 4096)
		for {
			if _, err := events.Read(buffer); err != nil {
				return
			}
			select {
			case opened <- time.Now():
			default:
			}
		}
	}()
	// The kernel takes some milliseconds over this close, which the teardown need not wait for.
	return opened, func() { go events.Close() }
}

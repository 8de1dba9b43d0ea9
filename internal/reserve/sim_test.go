package reserve

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quench-run/quench/internal/job"
)

const (
	seeds     = 300
	simGPUs   = 4
	queryTime = 30 * time.Millisecond
)

// world is a machine with its table of names, in simulated time.
type world struct {
	*testing.T
	mu    sync.Mutex
	names map[string]bool
	// vanished is closed, and replaced, whenever a name goes.
	vanished chan struct{}
	// dirtyUntil is when each GPU will be clean, and user the run that has been given it.
	dirtyUntil [simGPUs]time.Time
	user       [simGPUs]string
	queries    int
	started    []Request
	suspended  map[int]bool
}

func newWorld(t *testing.T) *world {
	return &world{T: t, names: map[string]bool{}, vanished: make(chan struct{}), suspended: map[int]bool{}}
}

type heldName struct {
	*world
	name string
}

func (h heldName) Close() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.names, h.name)
	close(h.vanished)
	h.vanished = make(chan struct{})
	return nil
}

func (w *world) Hold(name string) (heldName, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.names[name] {
		return heldName{}, ErrTaken
	}
	w.names[name] = true
	return heldName{w, name}, nil
}

func (w *world) List() ([]string, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Collect(maps.Keys(w.names)), nil
}

func (w *world) Await(ctx context.Context, names []string, limit time.Duration) {
	for over := time.After(limit); ; {
		w.mu.Lock()
		gone := slices.ContainsFunc(names, func(name string) bool { return !w.names[name] })
		vanished := w.vanished
		w.mu.Unlock()
		if gone {
			return
		}
		select {
		case <-vanished:
		case <-over:
			return
		case <-ctx.Done():
			return
		}
	}
}

// visibleIn reads a view, which here is just the digits of its GPUs.
func visibleIn(view string) (indexes []int) {
	for _, digit := range view {
		indexes = append(indexes, int(digit-'0'))
	}
	return indexes
}

func (w *world) machine(view string) Machine {
	look := func(context.Context) (candidates []job.Candidate, _ error) {
		w.mu.Lock()
		w.queries++
		for _, i := range visibleIn(view) {
			c := job.Candidate{Key: fmt.Sprint("GPU-", i), Index: i}
			if time.Now().Before(w.dirtyUntil[i]) {
				c.Busy = "memory in use"
			}
			candidates = append(candidates, c)
		}
		w.mu.Unlock()
		time.Sleep(queryTime)
		return candidates, nil
	}
	return Machine{
		Look: look, Suspended: func(pid int) bool { return w.suspended[pid] },
		UserName: func(uid int) string { return fmt.Sprint(uid) }, Waiting: func(string) {},
	}
}

// run waits for its GPUs, uses them, and leaves them dirty for leak after it has let go.
func (w *world) run(ctx context.Context, r Request, work, leak time.Duration) error {
	taken, err := Take(ctx, w, w.machine(r.View), r)
	if err != nil {
		return err
	}
	defer closeAll(taken.Held)
	w.mu.Lock()
	w.started = append(w.started, r)
	if want := (&waiter[heldName]{Request: r}).wanted(len(r.View)); len(taken.GPUs) != want {
		w.Errorf("%s got %d GPUs of %d", r.Name, len(taken.GPUs), want)
	}
	for _, gpu := range taken.GPUs {
		i := gpu.Index
		if w.user[i] != "" || time.Now().Before(w.dirtyUntil[i]) || !slices.Contains(visibleIn(r.View), i) {
			w.Errorf("%s got GPU %d, which %q has, or which is dirty or not its to see", r.Name, i, w.user[i])
		}
		w.user[i] = r.Name
	}
	w.mu.Unlock()
	select {
	case <-time.After(work):
	case <-ctx.Done():
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, gpu := range taken.GPUs {
		w.user[gpu.Index] = ""
		w.dirtyUntil[gpu.Index] = time.Now().Add(leak)
	}
	return nil
}

func request(n int, view string, count int) Request {
	name := fmt.Sprint("run-", n)
	return Request{Run: Run{1000 + n%2, name}, Token: name, PID: n + 1, Arrival: uint64(n), View: view, Count: count}
}

func TestSimulation(t *testing.T) {
	for seed := range seeds {
		synctest.Test(t, func(t *testing.T) { simulate(newWorld(t), rand.New(rand.NewPCG(uint64(seed), 0))) })
		if t.Failed() {
			t.Fatalf("seed %d", seed)
		}
	}
}

// simulate has 20 runs of different views and sizes come and go. Some are killed, and some leak memory for a while.
func simulate(w *world, random *rand.Rand) {
	upTo := func(limit time.Duration) time.Duration { return time.Duration(random.Int64N(int64(limit))) }
	var all sync.WaitGroup
	for n := range 20 {
		view := []string{"0123", "0123", "01", "23", "1", "12"}[random.IntN(6)]
		r, work, leak := request(n, view, random.IntN(len(view)+1)), upTo(time.Second), time.Duration(0)
		if random.IntN(4) == 0 {
			leak = upTo(3 * time.Second)
		}
		life, killed := time.Hour, random.IntN(4) == 0
		if killed {
			life = upTo(5 * time.Second)
		}
		all.Go(func() {
			ctx, cancel := context.WithTimeout(context.Background(), life)
			defer cancel()
			if err := w.run(ctx, r, work, leak); err != nil && !killed {
				w.Errorf("%s never started: %v", r.Name, err)
			}
		})
		synctest.Wait()
		time.Sleep(upTo(200*time.Millisecond) * time.Duration(random.IntN(2)))
	}
	all.Wait()
	for i, later := range w.started {
		overtaken := func(r Request) bool { return r.View == later.View && r.Arrival < later.Arrival }
		if j := slices.IndexFunc(w.started[i:], overtaken); j >= 0 {
			w.Errorf("%s started before %s", later.Name, w.started[i+j].Name)
		}
	}
	if len(w.names) > 0 {
		w.Errorf("names are left: %v", w.names)
	}
}

func TestOnlyTheFirstWaiterAsksTheDriver(t *testing.T) {
	queries := func(waiters int) (count int) {
		synctest.Test(t, func(t *testing.T) {
			w := newWorld(t)
			w.dirtyUntil[0] = time.Now().Add(time.Hour)
			ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
			defer cancel()
			var all sync.WaitGroup
			for n := range waiters {
				all.Go(func() { _ = w.run(ctx, request(n, "0", 1), 0, 0) })
				synctest.Wait()
			}
			all.Wait()
			count = w.queries
		})
		return count
	}
	if few, many := queries(2), queries(100); few == 0 || many > few {
		t.Errorf("2 waiters made %d queries, and 100 made %d", few, many)
	}
}

func TestASuspendedWaiterHoldsNobodyUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t)
		asleep := ticket{pid: 77, view: digest("0")}
		_, _ = w.Hold(asleep.name())
		w.suspended[asleep.pid] = true
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		if err := w.run(ctx, request(1, "0", 1), 0, 0); err != nil {
			t.Error(err)
		}
	})
}

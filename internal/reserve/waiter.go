package reserve

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/job"
)

const (
	// driverPoll is how often the first waiter asks about a GPU that is in use without a reservation.
	driverPoll = time.Second
	// queuePoll is how soon a waiter notices what no vanishing name tells, such as that another was suspended.
	queuePoll = 2 * time.Second
	// soon is the pause while another waiter is in the middle of something.
	soon = 50 * time.Millisecond
)

// ErrTaken means that another process holds a name.
var ErrTaken = errors.New("the name is taken")

// Names is the kernel's table of names.
type Names[Held io.Closer] interface {
	Hold(name string) (Held, error)
	List() ([]string, error)
	// Await returns when one of these names has vanished, at limit, or when ctx ends. It may return sooner.
	Await(ctx context.Context, names []string, limit time.Duration)
}

// Request is what one run waits for.
type Request struct {
	Run
	// Token is the run's own, and Enclosing are those of the runs that it was started in, outermost first.
	Token     string
	Enclosing []string
	PID       int
	// Arrival orders the waiters.
	Arrival uint64
	// View is the same for two runs only if the same GPUs are visible to them.
	View string
	// Count is how many GPUs it wants, or 0 for all that are visible.
	Count int
	// Deadline, unless it is zero, ends the wait.
	Deadline time.Time
}

// Machine is what a waiter knows of the machine, beside the names.
type Machine struct {
	// Look asks the driver about the visible GPUs. A job.Usage error ends the wait, and any other prolongs it.
	Look func(context.Context) ([]job.Candidate, error)
	// Suspended reports whether a waiter has been stopped by a signal, so that it would hold up all the rest.
	Suspended func(pid int) bool
	UserName  func(uid int) string
	// Waiting hears what is in the way, whenever that changes.
	Waiting func(why string)
}

// Reservation is some GPUs, and the names that hold them until they are closed.
type Reservation[Held io.Closer] struct {
	GPUs []job.Candidate
	Held []Held
}

// TimeoutError says what was still in the way at the deadline.
type TimeoutError string

func (e TimeoutError) Error() string { return "gave up waiting for " + string(e) }

// keyed is a GPU with the key of its lock.
type keyed struct {
	job.Candidate
	key string
}

type waiter[Held io.Closer] struct {
	Request
	Machine
	names  Names[Held]
	ticket ticket
	// gpus is the last reading, and looked means that there has been one.
	gpus   []keyed
	looked bool
	// told are the keys that were last named for its view.
	told []string
	// sight holds the names that tell the others of those GPUs.
	sight []Held
}

// obstacle is what a waiter has to wait for, and for how long at most before it looks again.
type obstacle struct {
	why   string
	names []string
	pause time.Duration
	// passing means that it may be none at all.
	passing bool
}

// failure is the obstacle of something that cannot be read, and may be by the next try.
func failure(what string, err error) *obstacle {
	return &obstacle{why: what + ": " + err.Error(), pause: driverPoll}
}

// Take waits for a run's turn, and reserves all of its GPUs at once.
func Take[Held io.Closer](ctx context.Context, names Names[Held], m Machine, r Request) (Reservation[Held], error) {
	w := &waiter[Held]{Request: r, Machine: m, names: names}
	w.ticket = ticket{Run: r.Run, arrival: r.Arrival, pid: r.PID, view: digest(r.View)}
	place, err := names.Hold(w.ticket.name())
	if err != nil {
		return Reservation[Held]{}, fmt.Errorf("join the queue for GPUs: %w", err)
	}
	defer place.Close()
	defer func() { closeAll(w.sight) }()
	for said := ""; ctx.Err() == nil; {
		taken, o, err := w.try(ctx)
		if err != nil || o == nil {
			return taken, err
		}
		if !r.Deadline.IsZero() && !o.passing {
			o.pause = min(o.pause, time.Until(r.Deadline))
		}
		if o.pause <= 0 {
			return taken, TimeoutError(o.why)
		}
		if o.why != said && !o.passing {
			said = o.why
			m.Waiting(said)
		}
		names.Await(ctx, o.names, o.pause)
	}
	return Reservation[Held]{}, ctx.Err()
}

func closeAll[Held io.Closer](held []Held) {
	for _, name := range held {
		_ = name.Close() // It is gone whatever comes of this.
	}
}

// try takes the GPUs, or says what is in the way. The names are read before the driver is asked,
// so a GPU that is taken has been seen clean after its last holder had let go of it.
func (w *waiter[Held]) try(ctx context.Context) (none Reservation[Held], _ *obstacle, _ error) {
	names, err := w.names.List()
	if err != nil {
		return none, failure("the list of reservations", err), nil
	}
	b := parse(names)
	b.queue = slices.DeleteFunc(b.queue, func(t ticket) bool { return t.compare(w.ticket) >= 0 })
	b.queue = w.withoutSuspended(b.queue)
	if o := w.withoutLooking(b); o != nil {
		return none, o, nil
	}
	if err := w.look(ctx, b); job.IsUsage(err) {
		return none, nil, err
	} else if err != nil {
		return none, failure("the GPUs", err), nil
	}
	t := turnOf(b, w.ticket, keysOf(w.gpus))
	count := w.wanted(len(w.gpus))
	chosen, busy := choose(t, w.gpus, count)
	if len(chosen) < count {
		return none, w.obstacle(b, t, busy), nil
	}
	taken, err := w.lock(chosen)
	if errors.Is(err, ErrTaken) {
		return none, &obstacle{why: "a GPU that another run has just taken", pause: soon}, nil
	}
	return taken, nil, err
}

// withoutSuspended looks at each view's last waiters only, as no earlier one makes a difference.
func (w *waiter[Held]) withoutSuspended(queue []ticket) (awake []ticket) {
	for _, t := range slices.Backward(queue) {
		if !slices.ContainsFunc(awake, func(later ticket) bool { return later.view == t.view }) && !w.Suspended(t.pid) {
			awake = append(awake, t)
		}
	}
	slices.Reverse(awake)
	return awake
}

func (w *waiter[Held]) wanted(visible int) int {
	if w.Count == 0 {
		return visible
	}
	return w.Count
}

// withoutLooking returns the obstacle that the names alone show, if they show one.
func (w *waiter[Held]) withoutLooking(b board) *obstacle {
	if keys, known := b.sees[w.ticket.view]; known {
		w.told = keys
	}
	keys := w.told
	follows := slices.ContainsFunc(b.queue, func(t ticket) bool { return t.view == w.ticket.view })
	switch {
	case follows && keys == nil:
		return &obstacle{why: "an earlier run to look at the GPUs", pause: soon, passing: !w.overdue()}
	// The first of a view looks for the others, and nobody is refused on another's word.
	case !follows && !w.looked || len(keys) == 0 || len(keys) < w.Count:
		return nil
	}
	b.sees[w.ticket.view] = keys // Nobody names them between one first waiter's start and the next one's look.
	t := turnOf(b, w.ticket, keys)
	if len(t.open) >= w.wanted(len(keys)) {
		return nil
	}
	return w.obstacle(b, t, nil)
}

// overdue reports whether the deadline is so far past that even another waiter's first look is not waited for.
func (w *waiter[Held]) overdue() bool {
	const lookLimit = 10 * time.Second
	return !w.Deadline.IsZero() && time.Since(w.Deadline) > lookLimit
}

// CheckCount refuses a number of GPUs that no wait could bring.
func CheckCount(count int, visible []job.Candidate) error {
	if len(visible) < count {
		return job.Usage(fmt.Errorf("--gpus %d: only %d GPU(s) are visible here; see: quench gpu", count, len(visible)))
	}
	return nil
}

// look asks the driver, and tells the others which GPUs this view has.
func (w *waiter[Held]) look(ctx context.Context, b board) error {
	candidates, err := w.Look(ctx)
	err = cmp.Or(err, CheckCount(w.Count, candidates))
	if err != nil && w.looked || job.IsUsage(err) {
		return err
	}
	before := keysOf(w.gpus)
	w.gpus = nil
	for _, c := range candidates {
		w.gpus = append(w.gpus, keyed{c, b.keyOf(c.Key, w.Enclosing)})
	}
	if keys := keysOf(w.gpus); !w.looked || !slices.Equal(keys, before) {
		w.tell(keys)
	}
	w.looked = true
	return err
}

// tell names the GPUs first and the end of the list last. A name that is missing only costs the order.
func (w *waiter[Held]) tell(keys []string) {
	closeAll(w.sight)
	w.sight = nil
	for _, key := range append(keys, endOfList) {
		if held, err := w.names.Hold(w.ticket.seesName(key)); err == nil {
			w.sight = append(w.sight, held)
		}
	}
}

func keysOf(gpus []keyed) (keys []string) {
	for _, gpu := range gpus {
		keys = append(keys, gpu.key)
	}
	return keys
}

// lock takes all of these GPUs, or none.
func (w *waiter[Held]) lock(gpus []keyed) (r Reservation[Held], err error) {
	for _, gpu := range gpus {
		lock, err := w.names.Hold(lockName(gpu.key))
		if err != nil {
			closeAll(r.Held)
			return Reservation[Held]{}, fmt.Errorf("reserve GPU %d: %w", gpu.Index, err)
		}
		r.Held = append(r.Held, lock)
		r.GPUs = append(r.GPUs, gpu.Candidate)
		// Without this name, the others are only not told who has the GPU.
		if label, err := w.names.Hold(Holding{w.Run, gpu.Index, gpu.key, w.Token}.name()); err == nil {
			r.Held = append(r.Held, label)
		}
	}
	return r, nil
}

func (w *waiter[Held]) obstacle(b board, t turn, busy []keyed) *obstacle {
	o := &obstacle{pause: queuePoll, passing: t.unsure && !w.overdue()}
	var parts []string
	for _, other := range t.ahead {
		o.names = append(o.names, other.name())
		parts = append(parts, "its turn after "+w.describe(other.Run))
	}
	var reserved []string
	for _, lock := range t.locks {
		// Only a waiter whose turn it is gains anything from a release.
		if len(t.ahead) == 0 || t.ahead[0].view != w.ticket.view {
			o.names = append(o.names, lockName(lock))
		}
		reserved = append(reserved, w.describeLock(b, lock))
	}
	for _, gpu := range busy {
		o.pause = driverPoll
		reserved = append(reserved, fmt.Sprintf("GPU %d (%s)", gpu.Index, gpu.Busy))
	}
	if t.unsure {
		o.pause = soon
	}
	slices.Sort(reserved)
	o.why = strings.Join(append(parts, reserved...), ", ")
	return o
}

func (w *waiter[Held]) describe(r Run) string { return r.Name + " of " + w.UserName(r.UID) }

func (w *waiter[Held]) describeLock(b board, lock string) string {
	i := slices.IndexFunc(b.holdings, func(h Holding) bool { return h.key == lock })
	if i < 0 {
		return "a GPU that is reserved"
	}
	return fmt.Sprintf("GPU %d (reserved by %s)", b.holdings[i].Index, w.describe(b.holdings[i].Run))
}

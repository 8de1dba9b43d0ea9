// Package reserve gives GPUs to one run at a time, in the order in which the runs ask.
//
// It keeps nothing but names in the kernel. A name can be held by one process only, every
// user can see it, and it vanishes with its holder. There are four kinds:
//
//	lock/KEY                            the reservation of one GPU
//	has/KEY/INDEX/TOKEN/UID/NAME        who has that, for the waiters to tell
//	waits/ARRIVAL/PID/VIEW/UID/NAME     a place in the queue
//	sees/VIEW/KEY/PID                   a GPU that the waiters with one view could be given
//
// Waiters share a view if the same GPUs are visible to them, so that only the first has to ask the driver.
// Only the first kind keeps two runs apart. The rest decide the order, and what users are told.
package reserve

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// endOfList stands in place of a key, to show that all GPUs of a view have been named.
const endOfList = "-"

// Run is a run as other users' runs see it.
type Run struct {
	UID  int
	Name string
}

// Holding is one GPU's reservation.
type Holding struct {
	Run
	Index      int
	key, token string
}

// ticket is a place in the queue.
type ticket struct {
	Run
	arrival uint64
	pid     int
	view    string
}

// board is all names at one moment.
type board struct {
	locks    []string
	holdings []Holding
	// queue is in order of arrival.
	queue []ticket
	// sees has the keys of each view that somebody has looked at.
	sees map[string][]string
}

// shown keeps a name within the kernel's limit.
func (r Run) shown() string { return fmt.Sprintf("%d/%.32s", r.UID, r.Name) }

func lockName(key string) string { return "lock/" + key }

func (h Holding) name() string {
	return fmt.Sprintf("has/%s/%d/%s/%s", h.key, h.Index, h.token, h.shown())
}

func (t ticket) name() string {
	return fmt.Sprintf("waits/%d/%d/%s/%s", t.arrival, t.pid, t.view, t.shown())
}

func (t ticket) seesName(key string) string { return fmt.Sprintf("sees/%s/%s/%d", t.view, key, t.pid) }

func (t ticket) compare(other ticket) int {
	return cmp.Or(cmp.Compare(t.arrival, other.arrival), cmp.Compare(t.pid, other.pid))
}

// parse reads a list of names. Anyone can make one, so what is malformed is passed over.
func parse(names []string) board {
	b := board{sees: map[string][]string{}}
	number := func(text string) int {
		n, _ := strconv.Atoi(text)
		return n
	}
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		switch f := strings.Split(name, "/"); {
		case f[0] == "lock" && len(f) == 2:
			b.locks = append(b.locks, f[1])
		case f[0] == "has" && len(f) == 6:
			h := Holding{Run: Run{number(f[4]), f[5]}, Index: number(f[2]), key: f[1], token: f[3]}
			b.holdings = append(b.holdings, h)
		case f[0] == "waits" && len(f) == 6:
			t := ticket{Run: Run{number(f[4]), f[5]}, arrival: uint64(number(f[1])), pid: number(f[2]), view: f[3]}
			b.queue = append(b.queue, t)
		case f[0] == "sees" && len(f) == 4 && !slices.Contains(b.sees[f[1]], f[2]):
			b.sees[f[1]] = append(b.sees[f[1]], f[2])
		}
	}
	for view, keys := range b.sees {
		if i := slices.Index(keys, endOfList); i >= 0 {
			b.sees[view] = slices.Delete(keys, i, i+1)
		} else {
			delete(b.sees, view)
		}
	}
	slices.SortFunc(b.queue, ticket.compare)
	return b
}

// lockOn returns the lock that keeps a key from being taken. A GPU stays reserved for
// as long as a run has it that was started inside the one which had reserved it.
func (b board) lockOn(key string) (lock string, held bool) {
	i := slices.IndexFunc(b.locks, func(lock string) bool { return lock == key || strings.HasPrefix(lock, key+"@") })
	if i < 0 {
		return "", false
	}
	return b.locks[i], true
}

// keyOf returns the key by which a GPU is locked. The runs inside a run that has reserved
// it would wait for that for ever, so they share it among themselves by a key of their own.
func (b board) keyOf(gpu string, enclosing []string) string {
	key := digest(gpu)
	for _, token := range slices.Backward(enclosing) {
		if slices.ContainsFunc(b.holdings, func(h Holding) bool { return h.token == token && h.gpu() == key }) {
			return key + "@" + token
		}
	}
	return key
}

func (h Holding) gpu() string {
	key, _, _ := strings.Cut(h.key, "@")
	return key
}

// Holdings returns the reservations of one GPU, given all names.
func Holdings(names []string, gpu string) []Holding {
	key := digest(gpu)
	return slices.DeleteFunc(parse(names).holdings, func(h Holding) bool { return h.gpu() != key })
}

package stop

import (
	"context"
	"errors"
	"flag"
	"maps"
	"os"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/quench-run/quench/internal/job"
)

func TestMain(m *testing.M) {
	_ = flag.Set("rapid.seed", "1") // a typed flag still wins
	os.Exit(m.Run())
}

// habit is how a simulated process takes signals.
type habit int

const (
	obeys habit = iota
	ignores
	forksAndExits
	unkillable
	foreign
)

type simulated struct {
	job.Process
	habit habit
	dead  bool
	got   []job.Signal
	// askedAt and killedAt are since the stop began; orphan is as of askedAt.
	askedAt, killedAt time.Duration
	orphan            bool
}

// world is a Kernel with a clock that only waiting moves.
type world struct {
	elapsed      time.Duration
	procs        map[int]*simulated
	killedGroups []int
}

func (w *world) add(parent int, comm string, h habit) *simulated {
	pid := len(w.procs) + 2
	w.procs[pid] = &simulated{Process: job.Process{ID: job.ID{PID: pid, Start: 1}, PPID: parent, Comm: comm}, habit: h}
	return w.procs[pid]
}

func (w *world) Now() time.Time          { return time.Unix(1e9, 0).Add(w.elapsed) }
func (w *world) KillCgroup(string) error { return errors.ErrUnsupported }

func (w *world) KillGroup(pgid int) error {
	w.killedGroups = append(w.killedGroups, pgid)
	return nil
}

func (w *world) Send(id job.ID, signals ...job.Signal) error {
	p := w.procs[id.PID]
	switch sig := signals[0]; {
	case p.dead:
		return os.ErrProcessDone
	case p.habit == foreign:
		return os.ErrPermission
	case sig == job.Kill:
		p.killedAt, p.dead = w.elapsed, p.habit != unkillable
	case sig != job.Cont:
		parent := w.procs[p.PPID]
		p.askedAt, p.orphan = w.elapsed, parent == nil || parent.dead || parent.habit == foreign
		if p.dead = p.habit == obeys || p.habit == forksAndExits; p.habit == forksAndExits {
			w.add(1, "heir", ignores)
		}
	}
	p.got = append(p.got, signals...)
	return nil
}

func (w *world) Wait(ids []job.ID, limit time.Duration) []job.ID {
	exited := slices.DeleteFunc(slices.Clone(ids), func(id job.ID) bool { return !w.procs[id.PID].dead })
	if len(exited) == 0 {
		w.elapsed += limit
	}
	return exited
}

func (w *world) sighting() (s Sighting) {
	for _, pid := range slices.Sorted(maps.Keys(w.procs)) {
		if p := w.procs[pid]; !p.dead {
			s.Members = append(s.Members, job.Member{Process: &p.Process})
		}
	}
	return s
}

func (w *world) stop(policy job.Policy, steering job.Steering, look Look) (result Result) {
	if look == nil {
		look = func([]int) ([]Sighting, error) { return []Sighting{w.sighting()}, nil }
	}
	All(w, []Job{{Policy: policy, First: w.sighting(), Done: func(r Result) { result = r }}}, look, steering)
	return result
}

func newWorld() *world { return &world{procs: map[int]*simulated{}} }

func TestLadderProperties(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		w := newWorld()
		for range rapid.IntRange(0, 25).Draw(t, "processes") {
			w.add(rapid.IntRange(1, len(w.procs)+1).Draw(t, "parent"), rapid.SampledFrom([]string{"python", "python", "bash"}).Draw(t, "comm"),
				rapid.SampledFrom([]habit{obeys, obeys, obeys, obeys, ignores, forksAndExits, unkillable, foreign}).Draw(t, "habit"))
		}
		policy := job.Policy{Signal: job.Term, Grace: time.Duration(rapid.IntRange(0, 4).Draw(t, "grace")) * time.Second, Timeout: 2 * time.Second}
		result := w.stop(policy, job.Steering{}, nil)

		if w.elapsed > policy.Grace+policy.Timeout+slice {
			t.Fatalf("the stop took %v", w.elapsed)
		}
		allObey := true
		for pid, p := range w.procs {
			allObey = allObey && p.habit == obeys
			i := slices.IndexFunc(result.Members, func(m *Tracked) bool { return m.PID == pid })
			terms := len(slices.DeleteFunc(slices.Clone(p.got), func(s job.Signal) bool { return s != job.Term }))
			parent := w.procs[p.PPID]
			switch {
			case i < 0 || result.Members[i].Gone != p.dead:
				t.Fatalf("%d is misreported", pid)
			case p.dead == (p.habit == unkillable || p.habit == foreign):
				t.Fatalf("%d: dead=%v with habit %d", pid, p.dead, p.habit)
			case terms > 1 || terms == 0 && policy.Grace > 0 && p.habit != foreign:
				t.Fatalf("%d got %v", pid, p.got)
			case slices.Contains(p.got, job.Kill) && p.killedAt < policy.Grace:
				t.Fatalf("%d was killed at %v", pid, p.killedAt)
			case terms == 1 && !p.orphan && parent.Comm != "bash" && p.askedAt < policy.Grace/2:
				t.Fatalf("%d was asked at %v, under a living parent", pid, p.askedAt)
			case terms == 1 && p.got[1] != job.Cont:
				t.Fatalf("%d got no CONT: %v", pid, p.got)
			}
		}
		if allObey && w.elapsed > 2*breather {
			t.Fatalf("an obedient job took %v", w.elapsed)
		}
	})
}

func TestAFailedOrUnsettledLookIsNeverGone(t *testing.T) {
	failure := errors.New("no /proc")
	for want, look := range map[error]Look{
		failure:      func([]int) ([]Sighting, error) { return nil, failure },
		errUnsettled: func([]int) ([]Sighting, error) { return []Sighting{{Unsettled: true}}, nil },
	} {
		w := newWorld()
		w.add(1, "python", obeys)
		if result := w.stop(job.Policy{Signal: job.Term, Grace: time.Second}, job.Steering{}, look); !errors.Is(result.Err, want) {
			t.Errorf("got %v, want %v", result.Err, want)
		}
	}
}

func TestCtrlCIsNotRepeatedButReachesThoseWhoIgnoreIt(t *testing.T) {
	w := newWorld()
	heard, deaf := w.add(1, "python", ignores), w.add(1, "python", obeys)
	heard.PGID, deaf.PGID, deaf.Ignored = 7, 7, 1<<(job.Int-1)
	w.stop(job.DefaultPolicy(), job.Steering{Interrupted: 7}, nil)
	if !slices.Equal(heard.got, []job.Signal{job.Kill}) || !slices.Equal(deaf.got, []job.Signal{job.Term, job.Cont}) {
		t.Errorf("got %v and %v", heard.got, deaf.got)
	}
}

func TestAJanitorThatStaysIsKilledAfterItsTime(t *testing.T) {
	w := newWorld()
	janitor := w.add(w.add(1, "python", obeys).PID, "python", ignores)
	janitor.Args = []string{"python", "-c", "from multiprocessing.resource_tracker import main;main(4)"}
	w.stop(job.DefaultPolicy(), job.Steering{}, nil)
	if !slices.Equal(janitor.got, []job.Signal{job.Kill}) || janitor.killedAt < janitorTime {
		t.Errorf("got %v at %v", janitor.got, janitor.killedAt)
	}
}

func TestAMuteMemberIsKilledBeforeItsParentIsAsked(t *testing.T) {
	w := newWorld()
	client := w.add(w.add(1, "timeout", ignores).PID, "docker", obeys)
	now := w.Now()
	l := newLadder(job.DefaultPolicy(), Asked{}, job.Steering{}, now)
	l.observe(w.sighting().Members)
	l.delegate(Delegation{Mute: []job.ID{client.ID}}, now)
	orders := l.due(now)
	if len(orders) != 2 || orders[0].to.ID != client.ID || orders[0].signal != job.Kill || orders[1].signal != job.Term {
		t.Errorf("got %+v", orders)
	}
}

func TestAFileServerIsAskedLast(t *testing.T) {
	w := newWorld()
	helper := w.add(1, "helper", obeys)
	trainer := w.add(1, "python", ignores)
	sighting := func() Sighting {
		s := w.sighting()
		if !helper.dead {
			s.FileServers = []job.ID{helper.ID}
		}
		trainer.dead = w.elapsed > 15*time.Second
		return s
	}
	look := func([]int) ([]Sighting, error) { return []Sighting{sighting()}, nil }
	All(w, []Job{{Policy: job.DefaultPolicy(), First: sighting(), Done: func(Result) {}}}, look, job.Steering{})
	if trainer.askedAt != 0 || helper.askedAt < 15*time.Second || slices.Contains(helper.got, job.Kill) {
		t.Errorf("the helper got %v at %v, and the trainer %v at %v", helper.got, helper.askedAt, trainer.got, trainer.askedAt)
	}
}

func TestCtrlCEndsOnlyTheWaitThatFollowsKill(t *testing.T) {
	w := newWorld()
	w.add(1, "python", unkillable)
	impatient := job.Steering{OnInterrupt: func(ctx context.Context) (context.Context, context.CancelFunc) {
		ctx, cancel := context.WithCancel(ctx)
		cancel()
		return ctx, cancel
	}}
	policy := job.DefaultPolicy()
	if result := w.stop(policy, impatient, nil); !result.CutShort || w.elapsed < policy.Grace || w.elapsed > policy.Grace+time.Second {
		t.Errorf("got %+v after %v", result, w.elapsed)
	}
}

func TestAJobThatOutrunsEveryLookIsKilledByItsGroupOrNotCalledGone(t *testing.T) {
	for _, groups := range [][]int{{7}, nil} {
		w := newWorld()
		// Each look finds a new process, which is dead before its signal.
		look := func([]int) ([]Sighting, error) {
			w.elapsed += 10 * time.Millisecond
			if len(w.killedGroups) > 0 {
				return []Sighting{{}}, nil
			}
			hop := w.add(1, "hopper", ignores)
			hop.dead = true
			return []Sighting{{Members: []job.Member{{Process: &hop.Process}}, Groups: groups}}, nil
		}
		w.add(1, "first", obeys)
		result := w.stop(job.Policy{Signal: job.Kill, Timeout: time.Second}, job.Steering{}, look)
		if (result.Err == nil) != (groups != nil) {
			t.Errorf("with the groups %v: got %v", groups, result.Err)
		}
	}
}

func TestASchedulersTermIsNotRepeatedButReachesAShellsOtherGroups(t *testing.T) {
	w := newWorld()
	script := w.add(1, "bash", ignores)
	trainer, saver := w.add(script.PID, "python", obeys), w.add(script.PID, "timeout", obeys)
	script.PGID, trainer.PGID, saver.PGID = 7, 8, 9
	script.Args, trainer.Start, saver.Start = []string{"bash"}, 5, 6
	look := func([]int) ([]Sighting, error) { return []Sighting{w.sighting()}, nil }
	policy := job.DefaultPolicy()
	All(w, []Job{{Policy: policy, Asked: Asked{Termed: []int{7}, TermedAt: 5}, First: w.sighting(), Done: func(Result) {}}}, look, job.Steering{})
	if !slices.Equal(script.got, []job.Signal{job.Kill}) || trainer.askedAt > 2*deliveryTime || saver.askedAt < policy.Grace/2 {
		t.Errorf("the script got %v; its children were asked after %v and %v", script.got, trainer.askedAt, saver.askedAt)
	}
}

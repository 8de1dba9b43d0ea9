package sim

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/job"
)

// How long each of a scan's two steps takes.
const quickStep, slowStep = 2 * time.Millisecond, 60 * time.Millisecond

var errNoMemory = errors.New("cannot allocate memory")

// selects is what the real scanner's filter does.
func (v *view) selects(want job.Interest, p *Process) bool {
	seen := v.read(p)
	hasEntry := func(prefix string) bool { _, has := seen.Env.After(prefix); return has }
	hasText := func(text string) bool { return strings.Contains(strings.Join(seen.Args, " "), text) }
	inCgroup := func(text string) bool {
		return text == "" || p.Container.ID != "" && (text == p.Container.ID || text == string(p.Container.Engine))
	}
	mayTag := v.self.UID == 0 || v.self.UID == p.UID
	return slices.Contains(want.PIDs, p.PID) || slices.Contains(want.UIDs, p.UID) ||
		slices.Contains(want.Leaders, p.PGID) || slices.Contains(want.Leaders, p.SID) ||
		want.AnyTag && p.Tag.OfRun() || want.Adopted && p.Tag.Adopted() && mayTag ||
		p.Tag != 0 && slices.Contains(want.Tags, p.Tag.Run()) || want.Holders && len(seen.Holds) > 0 ||
		slices.ContainsFunc(want.Env, hasEntry) || slices.ContainsFunc(want.Text, hasText) ||
		slices.ContainsFunc(want.CgroupText, inCgroup) || want.Anonymous && seen.Anonymous() && job.IsFile(p.Stdout)
}

// read is what this quench can see of a process.
func (v *view) read(p *Process) *job.Process {
	seen := p.Process
	if p.Stuck {
		seen.Args = nil
		seen.Env = ""
	}
	if v.self.UID != 0 && v.self.UID != p.UID {
		seen.Env = ""
		seen.Holds = nil
	}
	return &seen
}

func (v *view) unreadable(p *Process) bool { return p.Unreadable && v.during(v.Faults.ReadsFail) }

// scan is one scan in progress.
type scan struct {
	*view
	want  job.Interest
	found map[int]*job.Process
	// looked holds the processes that have had their turn, and failed the PIDs that could not be read.
	looked map[*Process]bool
	failed map[int]bool
	gaps   []job.Gap
}

// visit looks at each process that has not had its turn, and adds the descendants of what it has found.
func (s *scan) visit() {
	s.mu.Lock()
	defer s.mu.Unlock()
	fresh := slices.DeleteFunc(s.liveInOrder(), func(p *Process) bool { return s.looked[p] })
	for _, p := range fresh {
		s.looked[p] = true
		delete(s.found, p.PID) // The real scanner notices a reused PID by the identity of its process.
		switch {
		case s.unreadable(p):
			s.failed[p.PID] = true
		case s.selects(s.want, p):
			s.found[p.PID] = s.read(p)
		}
		if p.Stuck {
			s.gaps = append(s.gaps, job.ReadStuck.About(s.read(p), "could not be read"))
		}
	}
	for grown := true; grown; {
		grown = false
		for _, p := range fresh {
			if s.found[p.PID] == nil && !s.failed[p.PID] && s.found[p.PPID] != nil {
				s.found[p.PID] = s.read(p)
				grown = true
			}
		}
	}
}

// placed leaves out all that is beneath a process which could not be read.
func (s *scan) placed() (all []*job.Process) {
	for _, p := range s.found {
		above := p
		for s.found[above.PPID] != nil && s.found[above.PPID].Start <= above.Start {
			above = s.found[above.PPID]
		}
		if !s.failed[above.PPID] {
			if !s.want.Holds && !s.want.Holders {
				p.Holds = nil
			}
			all = append(all, p)
		}
	}
	return all
}

// Scan gives each process one turn, as the real one does. So it misses what a
// process becomes after its turn, but not what is born before the scan ends.
func (v *view) Scan(_ context.Context, want job.Interest) (*job.Snapshot, error) {
	if !v.self.Alive() {
		return job.NewSnapshot(nil), nil
	}
	step := quickStep
	if v.during(v.Faults.Slow) {
		step = slowStep
	}
	if v.during(v.Faults.ScanFails) {
		time.Sleep(step)
		return nil, errNoMemory
	}
	s := &scan{view: v, want: want, found: map[int]*job.Process{}, looked: map[*Process]bool{}, failed: map[int]bool{}}
	first, began := v.counters(), v.ticks()
	s.visit()
	time.Sleep(step)
	unsettled := v.during(v.Faults.Unsettled)
	last := v.counters()
	if unsettled {
		// A scan that loses the race may miss anything young.
		for pid, p := range s.found {
			young := p.Start+uint64(time.Second/tick) > v.ticks()
			if young && !slices.Contains(want.PIDs, pid) && !s.hasChild(pid) && p.PPID == 1 {
				delete(s.found, pid)
			}
		}
	} else {
		s.visit()
	}
	snapshot := job.NewSnapshot(s.placed())
	snapshot.Unsettled = unsettled
	snapshot.Gaps = s.gaps
	snapshot.First = first
	snapshot.Last = last
	snapshot.Began = began
	if len(s.failed) > 0 {
		snapshot.Gaps = append(snapshot.Gaps, job.ReadFailed.Gap("a read failed: "+errNoMemory.Error()))
	}
	s.markUnreadChildren(snapshot)
	time.Sleep(step) // The machine does not wait for the quench to act.
	return snapshot, nil
}

func (s *scan) markUnreadChildren(snapshot *job.Snapshot) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for pid := range s.found {
		if snapshot.Get(pid) == nil {
			snapshot.Unread = append(snapshot.Unread, pid)
		}
	}
	for pid := range s.failed {
		snapshot.Unread = append(snapshot.Unread, pid)
		if p := s.live[pid]; p != nil && snapshot.Get(p.PPID) != nil {
			snapshot.Get(p.PPID).UnreadChild = true
		}
	}
}

func (s *scan) hasChild(pid int) bool {
	for _, p := range s.found {
		if p.PPID == pid {
			return true
		}
	}
	return false
}

func (v *view) Rescan(ctx context.Context, want job.Interest) (*job.Snapshot, error) {
	return v.Scan(ctx, want)
}

func (v *view) ReadAll(pids []int, _ job.Interest) (found map[int]*job.Process, err error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	found = map[int]*job.Process{}
	for _, pid := range pids {
		switch p := v.live[pid]; {
		case p == nil:
		case v.unreadable(p):
			err = errNoMemory
		default:
			found[pid] = v.read(p)
		}
	}
	return found, err
}

func (v *view) Identify(pid int) (job.ID, job.Liveness) {
	v.mu.Lock()
	defer v.mu.Unlock()
	switch p := v.live[pid]; {
	case p == nil || !v.self.Alive():
		return job.ID{PID: pid}, job.Dead
	case v.unreadable(p):
		return job.ID{PID: pid}, job.Uncertain
	default:
		return p.ID, job.Alive
	}
}

func (v *view) Probe(id job.ID) job.Liveness {
	if id.PID <= 0 {
		return job.Uncertain
	}
	now, liveness := v.Identify(id.PID)
	if liveness == job.Alive && now != id {
		return job.Dead
	}
	return liveness
}

func (v *view) Leader(tid int) int {
	if _, liveness := v.Identify(tid); liveness == job.Dead {
		return 0
	}
	return tid
}

func (v *view) LastPID() int { return v.counters().PID }

func (v *view) counters() job.Counters {
	v.mu.Lock()
	defer v.mu.Unlock()
	return job.Counters{PID: v.lastPID, Forks: v.forks}
}

func (v *view) Ancestors() (chain []job.ID, err error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	for p := v.live[v.self.PPID]; p != nil; p = v.live[p.PPID] {
		chain = append(chain, p.ID)
	}
	return chain, nil
}

func (v *view) Pipeline() (readers, feeders []job.ID, err error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	for _, p := range v.live {
		if job.IsPipe(p.Stdout) && p.Stdout == v.self.Stdin {
			feeders = append(feeders, p.ID)
		}
	}
	return nil, feeders, nil
}

func (v *view) Serving(pids []int, _ func() []int) map[int]job.Service {
	v.mu.Lock()
	defer v.mu.Unlock()
	services := map[int]job.Service{}
	for _, pid := range pids {
		if p := v.live[pid]; p != nil {
			services[pid] = p.Serves
		}
	}
	return services
}

func (*view) Hidden(int) bool                    { return false }
func (*view) Suspended(job.ID) bool              { return false }
func (*view) Inspect(int) (job.Inspection, bool) { return job.Inspection{}, false }
func (v *view) Now() uint64                      { return v.ticks() }

func (v *view) Started(id job.ID) time.Time {
	return v.began.Add(time.Duration(id.Start)*tick - uptime)
}

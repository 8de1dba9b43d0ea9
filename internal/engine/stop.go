package engine

import (
	"crypto/rand"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/launch"
	"github.com/quench-run/quench/internal/records"
	"github.com/quench-run/quench/internal/stop"
)

const (
	// maxRestarts is how often an outsider may restart a job before it is named.
	maxRestarts = 3
	// restartWait gives such an outsider the time to show itself.
	restartWait = 60 * time.Millisecond
)

// target is one job that a selection has picked.
type target struct {
	id    string
	rule  attribute.Rule
	users job.Users
	plan  job.Policy
	// run is set for a quench run, whose members carry a tag already.
	run *job.Run
	// override is passed on to the runs found inside the job.
	override job.Override
	// lane is set for an authority's job, and known are the members that it had
	// before that authority was told or asked.
	lane  *lane
	known []job.Member
	// adopted, if set, is the tag to give them.
	adopted job.Tag
	// renew, if set, asks whether the job has still ended.
	renew func() (bool, error)
	// after, if set, follows the verification.
	after func(*job.Receipt)
}

// hunt is a target, and what one stop has learnt about it.
type hunt struct {
	target
	context attribute.Context
	looks   int
	last    job.Membership
	spared  map[job.ID]job.Exempt
	// unreadable are the processes that the last look could not judge.
	unreadable []*job.Process
	// outsiders counts, for each parent outside the job, its restarts of it.
	outsiders map[int]int
	restarter int
	lingered  bool
	// doubt is why newcomers to the job could not be judged.
	doubt error

	// gpu is what the job holds, and detached whom MPS has been asked about.
	gpu           *job.GPUClaim
	detached      map[job.ID]bool
	awaitsReading bool

	inner         sync.WaitGroup
	innerReceipts []*job.Receipt
}

// stopping is one command's pass down the ladder.
type stopping struct {
	*Engine
	hunts    []*hunt
	steering job.Steering
	dryRun   bool
	// keepers are the runs found inside these jobs, each cancelled once.
	keepers map[job.Tag]bool

	// devices is whether the machine has any accelerator.
	devices       bool
	gauge         *stop.Gauge
	mpsCandidates []int
	mu            sync.Mutex
	nodes         []string
}

// target returns the target of a job that is no quench run.
func (e *Engine) target(id string, rule attribute.Rule, users job.Users, override job.Override) target {
	return target{id: id, rule: rule, users: users, plan: e.Policy.With(override), override: override}
}

// stopAll stops the targets together, and returns a receipt for each.
func (e *Engine) stopAll(targets []target, steering job.Steering, dryRun bool) []job.Receipt {
	if len(targets) == 0 {
		return nil
	}
	s := &stopping{Engine: e, steering: steering, dryRun: dryRun, keepers: map[job.Tag]bool{}, devices: !dryRun && e.gpus.Present()}
	s.gauge = stop.NewGauge(s.readClaimed)
	defer s.gauge.Close()
	all := make([]int, len(targets))
	for i, t := range targets {
		h := &hunt{target: t, context: e.context(t.users, t.plan), spared: map[job.ID]job.Exempt{}, outsiders: map[int]int{}}
		h.context.Known, h.detached = map[job.ID][]job.Evidence{}, map[job.ID]bool{}
		for _, m := range t.known {
			h.context.Known[m.ID] = m.Evidence
		}
		h.last.Members, h.context.Adopted = t.known, t.adopted
		if t.run != nil && !dryRun {
			h.gpu = t.run.GPU
		}
		s.hunts, all[i] = append(s.hunts, h), i
	}
	receipts := make([]job.Receipt, len(targets))
	first, err := s.scan(all)
	if err != nil || dryRun {
		for i, h := range s.hunts {
			if receipts[i] = s.receipt(h, planned(h.last.Members, err)); h.after != nil {
				h.after(&receipts[i])
			}
		}
		return receipts
	}

	s.readBefore()
	s.detachMPS()

	var finishing sync.WaitGroup
	jobs := make([]stop.Job, len(targets))
	for i, h := range s.hunts {
		jobs[i] = stop.Job{
			Name: h.id, Policy: h.plan, First: first[i],
			Refused: func(m job.Member) {
				steering.Report(job.Progress{Job: h.id, Warning: describe(m.Process) + " " + e.refusal(m.PID)})
			},
			Done: func(result stop.Result) {
				finishing.Go(func() {
					receipts[i] = s.receipt(h, result)
					if h.after != nil {
						h.after(&receipts[i])
					}
				})
			},
		}
	}
	stop.All(e.kernel, jobs, s.look, steering)
	finishing.Wait()
	return receipts
}

func planned(members []job.Member, err error) stop.Result {
	result := stop.Result{Err: err}
	for _, m := range members {
		result.Members = append(result.Members, &stop.Tracked{Member: m})
	}
	return result
}

// look implements stop.Look.
func (s *stopping) look(indexes []int) ([]stop.Sighting, error) {
	defer s.detachMPS()
	return s.scan(indexes)
}

// scan looks once for all of these hunts.
func (s *stopping) scan(indexes []int) ([]stop.Sighting, error) {
	want := job.Interest{Holds: s.devices}
	for _, i := range indexes {
		want = want.Union(s.hunts[i].interest(s.uid))
	}
	scan := s.table.Scan
	if s.memo != nil && !slices.ContainsFunc(s.hunts, func(h *hunt) bool { return h.lane == nil }) {
		scan = func(want job.Interest) (*job.Snapshot, error) { return s.table.ScanWithin(want, s.memo) }
	}
	snapshot, err := scan(want)
	if err != nil {
		return nil, err
	}
	recogniseKeepers(snapshot)
	sightings := make([]stop.Sighting, len(indexes))
	linger, again := false, false
	for n, i := range indexes {
		h := s.hunts[i]
		sightings[n] = s.sight(h, snapshot)
		if len(h.last.Members) == 0 && len(h.outsiders) > 0 && !h.lingered {
			h.lingered, linger = true, true
		}
		again = s.admitNewcomers(h) || again
	}
	if linger {
		time.Sleep(restartWait)
	}
	if linger || again {
		return s.scan(indexes)
	}
	return sightings, nil
}

// admitNewcomers reports whether processes that have joined an ended job since
// it was judged are to be stopped too. It may have been requeued meanwhile.
func (s *stopping) admitNewcomers(h *hunt) bool {
	if h.context.Closed = h.renew != nil || h.context.Closed; h.renew == nil ||
		!slices.ContainsFunc(h.last.Spared, func(e job.Exempt) bool { return e.Reason == attribute.Newcomer }) {
		return false
	}
	ended, err := h.renew()
	if h.doubt = err; !ended {
		h.renew = nil
	}
	h.context.Closed = !ended
	return ended
}

func (h *hunt) interest(caller int) job.Interest {
	want := h.rule.Interest()
	for _, m := range h.last.Members {
		want.PIDs = append(want.PIDs, m.PID)
	}
	if h.context.Adopted != 0 {
		want.Tags = append(slices.Clip(want.Tags), h.context.Adopted.Run())
	}
	// Only the caller's own run can do without knowing whose each process is.
	want.Full = h.run == nil || h.run.UID != caller
	return want
}

// sight attributes a snapshot to one hunt, and acts on what is new in it.
func (s *stopping) sight(h *hunt, snapshot *job.Snapshot) stop.Sighting {
	if rule, ok := h.rule.(*attribute.OwnerRule); ok {
		rule.Found = h.lane.recognise(snapshot)
	}
	h.last = attribute.Members(snapshot, h.rule, h.context)
	h.unreadable = snapshot.Unreadable
	for _, spared := range h.last.Spared {
		if h.run != nil && spared.Why == job.Separate && s.orphanedInside(spared.Process) {
			s.delegate(h, spared.Process)
		} else {
			h.spared[spared.ID] = spared
		}
	}
	for _, keeper := range h.last.Keepers {
		s.delegate(h, keeper)
	}
	members := map[int]bool{}
	for _, m := range h.last.Members {
		members[m.PID] = true
		if _, known := h.context.Known[m.ID]; (!known || h.looks == 0) && !s.dryRun {
			h.context.Known[m.ID] = m.Evidence
			if h.run == nil {
				s.watchParent(h, m, members)
				s.adopt(h, m)
			}
		}
	}
	s.claim(h)
	h.looks++
	return stop.Sighting{
		Members: h.last.Members, Unsettled: snapshot.Unsettled, Abandon: h.restarter != 0,
		Cgroup: s.pureCgroup(h, snapshot, members),
	}
}

// adopt tags a member, so that a child it forks while dying is not lost.
func (s *stopping) adopt(h *hunt, m job.Member) {
	if m.Tag != 0 {
		return
	}
	if h.context.Adopted == 0 {
		h.context.Adopted = newAdoptedTag()
	}
	s.kernel.Adopt(m.ID, h.context.Adopted)
}

func newAdoptedTag() job.Tag { return job.RunID(rand.Text() + "@adopted").Tag().As(job.RoleAdopted) }

// watchParent notices a parent outside the job that keeps restarting it. A
// process that a member forked has the adopted tag; a restarted one has not.
func (s *stopping) watchParent(h *hunt, m job.Member, members map[int]bool) {
	_, byPID := h.rule.(attribute.PIDRule)
	inherited := m.Tag != 0 && m.Tag == h.context.Adopted
	if byPID || members[m.PPID] || inherited || m.PPID <= 1 {
		return
	}
	if h.looks == 0 {
		h.outsiders[m.PPID] = 0
	} else if _, was := h.outsiders[m.PPID]; was && m.Start >= s.self.Start {
		h.lingered = false
		if h.outsiders[m.PPID]++; h.outsiders[m.PPID] >= maxRestarts {
			h.restarter = m.PPID
		}
	}
}

// pureCgroup returns the run's cgroup if all that is in it may be killed.
func (s *stopping) pureCgroup(h *hunt, snapshot *job.Snapshot, members map[int]bool) string {
	if h.run == nil || h.run.UID != s.uid || slices.ContainsFunc(snapshot.Processes, func(p *job.Process) bool {
		return !members[p.PID] && slices.Contains(p.RunCgroups, h.run.Cgroup)
	}) {
		return ""
	}
	return h.run.Cgroup
}

// delegate cancels the run of a supervisor or guard that a hunt has selected.
func (s *stopping) delegate(h *hunt, keeper *job.Process) {
	tag := keeper.Tag.Run()
	h.context.Delegated = append(h.context.Delegated, tag)
	if s.keepers[tag] {
		return
	}
	s.keepers[tag] = true
	override := h.override
	if h.run != nil { // the inner run must fit within the outer one's grace
		override = job.Override{Grace: &h.plan.Grace, IncludeShared: h.plan.IncludeShared}
		if h.plan.Immediate() {
			override.Grace = new(time.Duration)
		}
	}
	receipt := new(job.Receipt)
	h.innerReceipts = append(h.innerReceipts, receipt)
	h.inner.Go(func() {
		*receipt = s.cancelKeeper(keeper, cancelling{override: override, steering: s.steering, dryRun: s.dryRun})
	})
}

// orphanedInside reports whether p is of a foreground run that has lost its
// supervisor. That run goes with the one it was started in.
func (s *stopping) orphanedInside(p *job.Process) bool {
	if !p.Tag.OfRun() || p.Tag.Role() != job.RoleMember {
		return false
	}
	return slices.ContainsFunc(s.loadRuns(records.Query{}), func(run job.Run) bool {
		return run.ID.Tag() == p.Tag && !run.Detached && !s.table.Alive(run.Supervisor)
	})
}

// recogniseKeepers gives guards and their supervisors the tags that a finite
// hard limit has kept them from carrying.
func recogniseKeepers(snapshot *job.Snapshot) {
	for _, p := range snapshot.Processes {
		if p.Tag.OfRun() || len(p.Args) != 2 || p.Args[1] != launch.GuardCommand {
			continue
		}
		tag := job.RunID(p.Env.Get(job.HookVar)).Tag()
		p.Tag = tag.As(job.RoleGuard)
		if parent := snapshot.Parent(p); parent != nil && len(parent.Args) > 0 && parent.Args[0] == p.Args[0] {
			if parent.Tag = tag.As(job.RoleSupervisor); parent.Marker().Tag() == tag {
				parent.Tag = tag.As(job.RoleDetached)
			}
		}
	}
}

func sortedExempt(spared map[job.ID]job.Exempt) []job.Exempt {
	return slices.SortedFunc(maps.Values(spared), func(a, b job.Exempt) int { return a.PID - b.PID })
}

package stop

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
)

const (
	// maxRestarts is how often an outsider may restart a job before it is named.
	maxRestarts = 3
	// restartWait gives such an outsider the time to show itself.
	restartWait = 60 * time.Millisecond
	// clearViewWait is how long the first look is repeated while it fails.
	clearViewWait = time.Second
	// maxRescans bounds the scans that follow one look at once.
	maxRescans = 2
)

// session is one pass of some targets down the ladder.
type session struct {
	Stopper
	ctx      context.Context
	steering job.Steering
	pursuits []*pursuit
	// began is when the session did, on the scale of start times.
	began uint64

	// hasDevices is whether the machine has any accelerator.
	hasDevices bool
	gauge      *Gauge
	// toDetach are the holders that have yet to be detached from a shared server.
	toDetach []*job.Process
	// nodes are the device nodes that any of the jobs has held. The gauge reads them.
	mu    sync.Mutex
	nodes []string
}

// pursuit is a tracker, with what a stop has done about it.
type pursuit struct {
	*tracker
	// visited holds the members that have been tagged, and whose parents have been noted.
	visited map[job.ID]bool
	looks   int
	// wasBlind means that a look has failed, so that it may have had members which were never seen.
	wasBlind bool
	// incidents are the gaps that no later look can close.
	incidents []job.Gap
	// requeued means that the job is wanted again, and unanswered why its owner could not say.
	requeued   bool
	unanswered string

	// outsiders counts, for each parent outside the job, its restarts of it.
	outsiders map[int]int
	restarter int
	// waited means that those parents have had the time to restart the job.
	waited bool

	claim    *job.GPUClaim
	detached map[job.ID]bool
	// departed are the holders that had died before the first look.
	departed []job.Member
	// measuring are the members that it had when a reading began that is still awaited.
	measuring []job.Member

	// innerReceipts each give the receipt of one inner run.
	innerReceipts []chan job.Receipt
	// keepers are the processes by which those runs were found.
	keepers []job.ID

	// snapshot is the latest. wasAtWork means that an engine had not answered when that was begun.
	snapshot  *job.Snapshot
	wasAtWork bool
	// inside are the containers in which an engine has been asked to stop what the job has executed.
	inside    []*box
	graceOver bool
	// keepersTold means that those of an enclosed run know of its stop.
	keepersTold bool
}

func newSession(ctx context.Context, stopper Stopper, targets []Target, steering job.Steering) *session {
	s := &session{
		Stopper: stopper, ctx: withMet(ctx), steering: steering,
		hasDevices: stopper.Host.Devices.Present(), began: stopper.Host.Processes.Now(),
	}
	s.gauge = NewGauge(ctx, s.readClaimed)
	for _, target := range targets {
		p := &pursuit{
			tracker: newTracker(stopper, target), claim: target.Claim,
			visited: map[job.ID]bool{}, outsiders: map[int]int{}, detached: map[job.ID]bool{},
		}
		if target.Run != nil {
			p.claim = target.Run.GPU
		}
		s.pursuits = append(s.pursuits, p)
	}
	return s
}

// begin takes the first look, and the reading that verification compares with.
func (s *session) begin() []Job {
	sightings, err := s.observe(s.pursuits)
	for deadline := time.Now().Add(clearViewWait); errors.Is(err, errUnreadChild) && time.Now().Before(deadline); {
		time.Sleep(slice)
		sightings, err = s.observe(s.pursuits)
	}
	if err != nil {
		sightings = s.blindSightings(err)
	}
	for _, p := range s.pursuits {
		s.claimDeparted(p)
	}
	s.readBefore()
	s.detach()
	jobs := make([]Job, len(s.pursuits))
	for i, p := range s.pursuits {
		s.tellEnclosed(p)
		sightings[i].Delegation = s.delegate(p, sightings[i].Members)
		jobs[i] = Job{
			Name: p.ID, Policy: p.Policy, Asked: p.Asked, First: sightings[i],
			GraceOver: func() { s.endGrace(p) },
			Refused: func(m job.Member) {
				s.steering.Report(job.Progress{Job: p.ID, Warning: m.Describe() + " " + s.refusal(m.PID)})
			},
		}
	}
	return jobs
}

// tellEnclosed tells the keepers of an enclosed run, once a look has shown that no other job would end with it.
func (s *session) tellEnclosed(p *pursuit) {
	if p.Enclosed == nil || p.keepersTold || p.hasUnjudgedEnclosure() {
		return
	}
	if p.context.Contained.Refused[p.Enclosed.Container.ID] == "" {
		p.keepersTold = true
		s.TellKeepers(*p.Run)
	}
}

// blindSightings stand in for a first look that failed. A keeper still knows the
// process that it has started, whose descendants all carry the run's tag.
func (s *session) blindSightings(err error) []Sighting {
	sightings := make([]Sighting, len(s.pursuits))
	for i, p := range s.pursuits {
		p.wasBlind = true
		sightings[i] = Sighting{Err: err, Abandon: errors.Is(err, errors.ErrUnsupported)}
		if p.Run != nil && p.Run.Supervisor == s.Host.Self {
			p.members = slices.DeleteFunc(slices.Clone(p.Seen), func(m job.Member) bool { return !p.mayCarry(m) })
			sightings[i].Members = p.members
		}
	}
	return sightings
}

// look implements Look.
func (s *session) look(indexes []int) ([]Sighting, error) {
	pursuits := make([]*pursuit, len(indexes))
	for n, i := range indexes {
		pursuits[n] = s.pursuits[i]
		pursuits[n].wasAtWork = pursuits[n].enginesAtWork()
	}
	sightings, err := s.observe(pursuits)
	if err == nil && s.awaitRestarts(pursuits) {
		sightings, err = s.observe(pursuits)
	}
	s.detach()
	for i := range sightings {
		s.tellEnclosed(pursuits[i])
		sightings[i].Delegation = s.delegate(pursuits[i], sightings[i].Members)
	}
	return sightings, err
}

// observe scans, and acts on what is new in each job.
func (s *session) observe(pursuits []*pursuit) ([]Sighting, error) {
	trackers := make([]*tracker, len(pursuits))
	for i, p := range pursuits {
		trackers[i] = p.tracker
	}
	for rescans := 0; ; rescans++ {
		snapshot, err := scan(s.ctx, s.Host, trackers, job.Interest{Holds: s.hasDevices})
		if err != nil {
			return nil, err
		}
		if err := requireClearView(pursuits); err != nil {
			return nil, err
		}
		outdated, err := s.adoptAll(pursuits, snapshot)
		if err != nil {
			return nil, err
		}
		admitted := s.judgeNewcomers(pursuits, snapshot)
		if admitted {
			_, err = s.adoptAll(pursuits, snapshot)
		}
		if err != nil {
			return nil, err
		}
		sightings := make([]Sighting, len(pursuits))
		for i, p := range pursuits {
			sightings[i] = s.absorb(p, snapshot)
		}
		if !outdated && !admitted || rescans == maxRescans {
			return sightings, nil
		}
	}
}

// absorb makes a snapshot a part of one job's stop.
func (s *session) absorb(p *pursuit, snapshot *job.Snapshot) Sighting {
	s.hold(p, snapshot)
	for _, process := range p.innerRuns(snapshot) {
		s.cancelInner(p, process)
	}
	groups := s.restlessGroups(p, snapshot)
	p.remember(snapshot)
	s.watchParents(p)
	s.noteClaim(p)
	p.looks++
	p.snapshot = snapshot
	p.wasBlind = p.wasBlind || p.failure != nil
	return Sighting{
		Members: p.members, Unsettled: snapshot.Unsettled, Err: p.failure, Abandon: p.restarter != 0,
		Cgroup: s.pureCgroup(p, snapshot), Groups: groups,
		FileServers: p.fileServers(), InnerAtWork: p.innerAtWork(),
	}
}

// hold suspends the member that must outlive this stop.
func (s *session) hold(p *pursuit, snapshot *job.Snapshot) {
	isMember := slices.ContainsFunc(p.last.Members, func(m job.Member) bool { return m.ID == p.Hold })
	if p.held || !isMember || s.Host.Signals.Send(p.Hold, job.Suspend) != nil {
		return
	}
	p.held = true
	for _, m := range p.last.Members {
		p.context.Known[m.ID] = m
	}
	p.attribute(snapshot, p.context)
	if held := snapshot.Get(p.Hold.PID); len(held.Holds) > 0 {
		text := "is left for its scheduler to end, so its GPU memory was not verified"
		p.incidents = append(p.incidents, job.NotAsked.About(held, text))
	}
}

// restlessGroups returns the groups that have had new members at two looks in a row, and hold nothing else.
// The first of those looks has the second one scan the whole group.
func (s *session) restlessGroups(p *pursuit, snapshot *job.Snapshot) (pure []int) {
	scanned := p.restless
	p.restless = nil
	if !p.graceOver || p.failure != nil || s.Host.Processes.Hidden(1) {
		return nil
	}
	for _, m := range p.last.Members {
		if _, known := p.context.Known[m.ID]; !known {
			p.restless = job.Union(p.restless, []int{m.PGID})
		}
	}
	for _, group := range p.restless {
		if slices.Contains(scanned, group) && attribute.FillsGroup(p.last, snapshot, group) {
			pure = append(pure, group)
		}
	}
	return pure
}

// pureCgroup returns the run's cgroup if all that is in it may be killed.
func (s *session) pureCgroup(p *pursuit, snapshot *job.Snapshot) string {
	if p.Run == nil || p.Run.Cgroup == "" || p.Run.UID != s.Host.UID || p.failure != nil {
		return ""
	}
	inside := 0
	for _, process := range snapshot.Processes {
		if slices.Contains(process.RunCgroups, p.Run.Cgroup) {
			inside++
		}
	}
	for _, m := range p.last.Members {
		if slices.Contains(m.RunCgroups, p.Run.Cgroup) {
			inside--
		}
	}
	if inside > 0 {
		return ""
	}
	return p.Run.Cgroup
}

package stop

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/job"
)

const (
	// maxRestarts is how often an outsider may restart a job before it is named.
	maxRestarts = 3
	// restartWait gives such an outsider the time to show itself.
	restartWait = 60 * time.Millisecond
	// clearViewWait is how long a stop holds back while reads fail. A member's
	// unread children would be lost for good if it died before they were tagged.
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
	// inner holds the runs found inside these jobs, each of which is cancelled once.
	inner map[job.Tag]bool
	// failingSince is when reads began to fail, if the last scan had any that did.
	failingSince time.Time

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

	claim         *job.GPUClaim
	detached      map[job.ID]bool
	awaitsReading bool

	// innerReceipts each give the receipt of one inner run.
	innerReceipts []chan job.Receipt
}

func newSession(ctx context.Context, stopper Stopper, targets []Target, steering job.Steering) *session {
	s := &session{
		Stopper: stopper, ctx: ctx, steering: steering, inner: map[job.Tag]bool{},
		hasDevices: stopper.Host.Devices.Present(),
	}
	s.gauge = NewGauge(ctx, s.readClaimed)
	for _, target := range targets {
		p := &pursuit{
			tracker: newTracker(s.Host, target),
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
	for errors.Is(err, errNoClearView) {
		time.Sleep(slice)
		sightings, err = s.observe(s.pursuits)
	}
	if err != nil {
		sightings = s.blindSightings(err)
	}
	s.readBefore()
	s.detach()
	jobs := make([]Job, len(s.pursuits))
	for i, p := range s.pursuits {
		jobs[i] = Job{Name: p.ID, Policy: p.Policy, First: sightings[i], Refused: func(m job.Member) {
			s.steering.Report(job.Progress{Job: p.ID, Warning: m.Describe() + " " + s.refusal(m.PID)})
		}}
	}
	return jobs
}

// blindSightings stand in for a first look that failed. A keeper still knows the
// process that it has started, whose descendants all carry the run's tag.
func (s *session) blindSightings(err error) []Sighting {
	sightings := make([]Sighting, len(s.pursuits))
	for i, p := range s.pursuits {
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
	}
	sightings, err := s.observe(pursuits)
	if err == nil && s.awaitRestarts(pursuits) {
		sightings, err = s.observe(pursuits)
	}
	s.detach()
	return sightings, err
}

// errNoClearView means that reads have only just begun to fail, and new members are not taken yet.
var errNoClearView = errors.New("some processes could not be read")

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
		if err := s.requireClearView(pursuits, snapshot); err != nil {
			return nil, err
		}
		outdated := s.adoptAll(pursuits, snapshot)
		admitted := s.judgeNewcomers(pursuits, snapshot)
		sightings := make([]Sighting, len(pursuits))
		for i, p := range pursuits {
			sightings[i] = s.absorb(p, snapshot)
		}
		if !outdated && !admitted || rescans == maxRescans {
			return sightings, nil
		}
	}
}

// requireClearView fails for a while if a job that quench did not start has a new
// member, and a failed read may hide its children. After that it records the doubt.
func (s *session) requireClearView(pursuits []*pursuit, snapshot *job.Snapshot) error {
	if !job.ReadFailed.In(snapshot.Gaps) {
		s.failingSince = time.Time{}
		return nil
	}
	if s.failingSince.IsZero() {
		s.failingSince = time.Now()
	}
	for _, p := range pursuits {
		unvisited := func(m job.Member) bool { return !p.visited[m.ID] }
		anyNew := p.looks == 0 || len(p.newcomers()) > 0 || slices.ContainsFunc(p.last.Members, unvisited)
		if p.Run != nil || !anyNew {
			continue
		}
		if time.Since(s.failingSince) < clearViewWait {
			return errNoClearView
		}
		text := "a child of " + p.ID + " may have been missed, since " + p.failure.Error()
		p.incidents = append(p.incidents, job.ReadFailed.Gap(text))
	}
	return nil
}

// absorb makes a snapshot a part of one job's stop.
func (s *session) absorb(p *pursuit, snapshot *job.Snapshot) Sighting {
	s.hold(p, snapshot)
	for _, process := range p.innerRuns(s.Nested, snapshot) {
		s.cancelInner(p, process)
	}
	p.remember(snapshot)
	s.watchParents(p)
	s.noteClaim(p)
	p.looks++
	return Sighting{
		Members: p.members, Unsettled: snapshot.Unsettled, Err: p.failure, Abandon: p.restarter != 0,
		Cgroup: s.pureCgroup(p, snapshot),
	}
}

// adoptAll tags the new members of each job, and reports whether another scan has
// to follow. A child that was born between the scan and its parent's tag can be
// found only while that parent lives.
func (s *session) adoptAll(pursuits []*pursuit, snapshot *job.Snapshot) (outdated bool) {
	anyNew := false
	var complete []*pursuit
	for _, p := range pursuits {
		tried, all := s.adopt(p)
		anyNew = anyNew || tried
		if all && snapshot.Complete() {
			complete = append(complete, p)
		}
	}
	if anyNew && s.Host.Processes.LastPID() != snapshot.LastPID {
		return true
	}
	for _, p := range complete {
		p.context.AllTagged = true
	}
	return false
}

// adopt tags the new members of a job that quench did not start. It reports
// whether there were any, and whether every member now has an adopted tag.
func (s *session) adopt(p *pursuit) (tried, all bool) {
	if p.Run != nil {
		return false, false
	}
	ofRun := func(m job.Member) bool { return m.Tag.OfRun() }
	all = len(p.last.Members) > 0 && !slices.ContainsFunc(p.last.Members, ofRun)
	for id, tag := range p.Adoption.Tags(p.last.Members, p.context.Known) {
		tried = tried || !p.visited[id]
		all = !p.visited[id] && s.Host.Signals.Adopt(id, tag) && all
	}
	return tried, all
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

func (s *session) cancelInner(p *pursuit, process *job.Process) {
	if s.inner[process.Tag.Run()] {
		return
	}
	s.inner[process.Tag.Run()] = true
	receipt := make(chan job.Receipt, 1)
	p.innerReceipts = append(p.innerReceipts, receipt)
	override := p.innerOverride()
	go func() { receipt <- s.Nested.CancelInner(s.ctx, process, override, s.steering) }()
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

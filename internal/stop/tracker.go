package stop

import (
	"context"
	"maps"
	"slices"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/host"
	"github.com/quench-run/quench/internal/job"
)

// Why a newcomer is spared, under each grant that does not cover it.
const (
	unconfirmed = "was not in the plan that was agreed to"
	// Unjudged is also how a receipt tells that there may be another attempt.
	Unjudged = "started after the job was last seen to have ended"
)

// maxUnfinished is how many inner runs a record may send a stop after. Each costs a scan.
const maxUnfinished = 256

// tracker follows one target from look to look. It only reads.
type tracker struct {
	Target
	host    *host.Host
	nested  Nested
	context attribute.Context
	// last is what the latest snapshot says of the job, and failure why that may be incomplete.
	last    job.Membership
	failure error
	// members are those of last, and the earlier ones that a failed read may hide.
	members []job.Member
	// released are the earlier members that have turned out to be something else, such as a daemon.
	released map[job.ID]bool
	// spared and doubts outlast the look that found them, as their tie to the job may not.
	spared map[job.ID]job.Exempt
	doubts map[job.ID]job.Gap
	// runsAsked are the runs whose records have been read for what they have spared.
	runsAsked map[job.Label]bool
	// sawAll means that a scan has had no failed read.
	sawAll bool
	// held means that Hold has been suspended.
	held bool
	// restless are the process groups in which the last look after the grace has found new members.
	restless []int

	// boxes are the containers that go with the job, and houses those that its other members live in.
	boxes, houses []*box
	// enclosureJudged means that the container around an enclosed run has been held against other jobs.
	enclosureJudged bool
	// endsFirst is the first process of that container, if it ends with the run.
	endsFirst job.ID
	// asked holds the containers that are known to go with it or not, and engineGaps what has come of that.
	asked      map[string]bool
	engineGaps []job.Gap
}

func newTracker(s Stopper, target Target) *tracker {
	h := s.Host
	t := &tracker{
		Target: target, host: h, nested: s.Nested, asked: map[string]bool{}, runsAsked: map[job.Label]bool{},
		released: map[job.ID]bool{}, spared: map[job.ID]job.Exempt{}, doubts: map[job.ID]job.Gap{},
	}
	t.context = attribute.Context{
		Users: t.Users, Handover: t.Handover, Adoption: t.Adoption, Known: map[job.ID]job.Member{},
		Departed: map[job.ID]attribute.Departure{},
		Services: map[job.ID]job.Service{}, TakeKeepers: t.takeKeepers, Contained: attribute.ContainedIn(t.Run),
		Daemons: slices.Concat(h.Policy.Daemons, t.Policy.Daemons), IncludeShared: t.Policy.IncludeShared,
	}
	if t.Requeued {
		t.context.BeforeRequeue = t.Handover
	}
	for _, m := range t.Seen {
		t.context.Known[m.ID] = m
	}
	switch t.Grant {
	case Named:
	case Ended:
		t.context.SpareNewcomers = Unjudged
	default:
		t.context.SpareNewcomers = unconfirmed
	}
	return t
}

func (t *tracker) interest() job.Interest {
	want := t.Rule.Interest().Union(t.containerInterest())
	want.PIDs = slices.Clip(want.PIDs)
	for _, m := range t.members {
		want.PIDs = append(want.PIDs, m.PID)
	}
	if !t.sawAll {
		for _, m := range t.Seen {
			want.PIDs = append(want.PIDs, m.PID)
		}
	}
	want.Leaders = job.Union(want.Leaders, t.restless)
	want.Adopted = t.Run == nil
	// Only the caller's own run can do without knowing whose each process is, and which engine it talks to.
	want.Full = t.Run == nil || t.Run.UID != t.host.UID || t.Run.Relay.Path != "" || t.Enclosed != nil
	return want
}

// scan takes one snapshot for all of these trackers, and attributes it to each.
func scan(ctx context.Context, h *host.Host, trackers []*tracker, want job.Interest) (*job.Snapshot, error) {
	inParallel(trackers, func(t *tracker) bool { return len(t.Containers) > 0 }, func(t *tracker) { t.askStarted(ctx) })
	snapshot, err := scanOnce(ctx, h, trackers, want)
	if err != nil {
		return nil, err
	}
	inParallel(trackers, (*tracker).entersContainer, func(t *tracker) { t.askEntered(ctx, snapshot) })
	if slices.ContainsFunc(trackers, (*tracker).hasUnscannedBox) {
		snapshot, err = scanOnce(ctx, h, trackers, want)
	}
	if err != nil {
		return nil, err
	}
	judgeShared(ctx, trackers, snapshot)
	for _, t := range trackers {
		t.recallServices(snapshot)
	}
	findServices(h, trackers, snapshot)
	return snapshot, nil
}

func scanOnce(ctx context.Context, h *host.Host, trackers []*tracker, want job.Interest) (*job.Snapshot, error) {
	for _, t := range trackers {
		want = want.Union(t.interest())
	}
	snapshot, err := h.Processes.Scan(ctx, want)
	if err != nil {
		return nil, err
	}
	caller, err := h.Caller(snapshot.Processes)
	if err != nil {
		return nil, err
	}
	attribute.RecogniseKeepers(snapshot)
	rules := make([]attribute.Rule, len(trackers))
	for i, t := range trackers {
		t.context.Caller = caller
		rules[i], err = attribute.Bind(t.Rule, snapshot, t.context)
		if err != nil {
			return nil, err
		}
	}
	for i, t := range trackers {
		t.Rule = rules[i]
		maps.Copy(t.context.Departed, t.context.KeptByWorkers(snapshot, t.Rule))
		t.attribute(snapshot, t.context)
	}
	return snapshot, nil
}

func (t *tracker) attribute(snapshot *job.Snapshot, c attribute.Context) {
	rule := t.Rule
	if t.held {
		rule = attribute.Keeping(rule, t.Hold, t.HoldReason)
	}
	t.last = attribute.Members(snapshot, rule, c)
	t.failure = snapshot.Failure()
}

// remember makes what the latest snapshot has shown a part of what is known.
func (t *tracker) remember(snapshot *job.Snapshot) {
	for _, p := range t.last.Spared {
		earlier, listed := t.spared[p.ID]
		wasShared := listed && earlier.Why == job.Shared
		t.spared[p.ID] = p
		if wasShared { // It keeps its reason, but may have opened a GPU since.
			t.spared[p.ID] = job.Exempt{Process: p.Process, Why: earlier.Why, Reason: earlier.Reason}
		}
		// That this very stop has spared a process before says nothing new about it.
		if !wasShared || p.Why != job.Bystander {
			delete(t.doubts, p.ID)
		}
	}
	t.context.Handover = t.context.Handover.With(attribute.HandoverOf(t.last.Spared, t.context.Daemons, 0))
	for _, gap := range t.last.Gaps {
		if gap.Process != nil && !aboutThisLook(gap) {
			t.doubts[gap.Process.ID] = gap
		}
	}
	isMember := make(map[job.ID]bool, len(t.last.Members))
	for _, m := range t.last.Members {
		isMember[m.ID] = true
		if earlier, known := t.context.Known[m.ID]; !known || m.Claimed.After(earlier.Claimed) {
			t.context.Known[m.ID] = m
		}
		delete(t.spared, m.ID)
		delete(t.doubts, m.ID)
		delete(t.released, m.ID)
		delete(t.context.Departed, m.ID)
	}
	for _, m := range t.Seen {
		if !isMember[m.ID] && snapshot.Has(m.ID) {
			t.release(snapshot.Get(m.PID))
		}
	}
	t.context.Begun = true
	t.sawAll = t.sawAll || t.failure == nil
	// Under hidepid a member can vanish from /proc and live on.
	mayHide := !snapshot.Complete() || t.host.Processes.Hidden(1)
	earlier := t.members
	t.members = slices.Clip(t.last.Members)
	for _, m := range earlier {
		switch {
		case isMember[m.ID]:
		case snapshot.Has(m.ID):
			t.release(snapshot.Get(m.PID))
		case mayHide && t.mayCarry(m):
			t.members = append(t.members, m)
		}
	}
}

// release notes that a process has turned out to be no member.
func (t *tracker) release(p *job.Process) {
	t.released[p.ID] = true
	if _, departed := t.context.Departed[p.ID]; !departed && t.context.MovedOn(p, t.Rule.Test(p)) {
		t.context.Departed[p.ID] = attribute.Departure{}
	}
}

// mayCarry reports whether a member that a snapshot lacks is still to be stopped.
func (t *tracker) mayCarry(m job.Member) bool {
	return !m.Tag.Keeper() && t.host.MayLive(m.ID)
}

// followsChildrenOf reports whether a member's children would still be found after its death.
func (t *tracker) followsChildrenOf(m job.Member) bool {
	if rule, isRun := t.Rule.(attribute.RunRule); isRun {
		return !rule.MarkerOnly
	}
	return t.context.AllTagged && m.Tag.Adopted()
}

// aboutThisLook reports whether a gap says how one look went, and nothing about the next.
func aboutThisLook(gap job.Gap) bool { return gap.Kind == job.ReadStuck || gap.Kind == job.ReadRefused }

func (t *tracker) newcomers() (newcomers []job.Exempt) {
	for _, p := range t.last.Spared {
		if p.Why == job.Newcomer {
			newcomers = append(newcomers, p)
		}
	}
	return newcomers
}

func (t *tracker) sparedInOrder() []job.Exempt {
	return slices.SortedFunc(maps.Values(t.spared), func(a, b job.Exempt) int { return a.PID - b.PID })
}

// innerRuns returns a process of each run that the latest snapshot shows inside
// the job. From then on, those runs' processes are no longer the job's.
func (t *tracker) innerRuns(snapshot *job.Snapshot) (found []*job.Process) {
	found = slices.Clone(t.last.Keepers)
	for _, id := range t.Unfinished[:min(len(t.Unfinished), maxUnfinished)] {
		found = append(found, &job.Process{Tag: id.TagMeant(), UID: t.UID})
	}
	t.Unfinished = nil
	own, isRun := t.Rule.(attribute.RunRule)
	t.last.Spared = slices.DeleteFunc(t.last.Spared, func(p job.Exempt) bool {
		// A foreground run that has lost its supervisor goes with the run that it was started in.
		ofAnotherRun := isRun && p.Why == job.Separate && p.Tag.Run() != own.Tag
		abandoned := ofAnotherRun && t.nested.Abandoned(p.Process, snapshot)
		if abandoned {
			found = append(found, p.Process)
		}
		return abandoned
	})
	for _, p := range found {
		t.context.Delegated = append(t.context.Delegated, p.Label())
	}
	return found
}

// innerOverride is how to stop the runs inside the job.
func (t *tracker) innerOverride() job.Override {
	if t.Run == nil {
		return t.Inner
	}
	// An inner run must fit within the outer one's grace.
	grace := t.Policy.Grace
	if t.Policy.Immediate() {
		grace = 0
	}
	return job.Override{Grace: &grace, IncludeShared: t.Policy.IncludeShared}
}

package consult

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/ledger"
	"github.com/quench-run/quench/internal/plan"
	"github.com/quench-run/quench/internal/stop"
)

const leastBeat = time.Second

// followed is a job that a watch has seen on this node.
type followed struct {
	job.Holding
	// step is the job as it was last found. Only its id is known of one from before a restart.
	step plan.Step
	runs seenRuns
	// strays are its earlier members that have lost their id and their parent, and may still be alive.
	strays []job.Member
	// lingering are the GPU holders that its pooled worker has started for it, and has outlived its claim with.
	// blamed means that they did so after the row had ended.
	lingering []job.Member
	blamed    bool
	// noted are those of both that the ledger has been told of.
	noted []job.ID
	// unsent means that the board has not heard of its stage.
	unsent bool
	// leftAt is when it was seen to have ended by itself, and suspected means that its row was still live then.
	leftAt    time.Time
	suspected bool
}

// follower implements plan.Follower.
type follower struct {
	*Owner
	board  job.Board
	post   job.Post
	dryRun bool
	// vanished are the jobs that have gone, though not by this watch's stop. Only a pass uses them.
	vanished map[string]plan.Step

	mu   sync.Mutex
	jobs map[string]*followed
	// stops counts those under way for each id, which several users or spellings may share. receipts are of the rest.
	stops    map[string]int
	receipts map[string][]job.Receipt
	// requeued holds the ids that have been seen to be wanted during those stops.
	requeued map[string]bool

	// sending is held while the board is written, and guards the rest.
	sending                        sync.Mutex
	recalled                       bool
	nextBeat, nextCheck, nextPrune time.Time
}

// Follower implements plan.Followed.
func (o *Owner) Follower(interval time.Duration, dryRun bool) plan.Follower {
	board, hasBoard := o.authority.(job.Board)
	if !hasBoard {
		return nil
	}
	return &follower{
		Owner: o, board: board, dryRun: dryRun, jobs: map[string]*followed{}, vanished: map[string]plan.Step{},
		stops: map[string]int{}, receipts: map[string][]job.Receipt{}, requeued: map[string]bool{},
		nextPrune: time.Now().Add(rand.N(pruneEvery)),
		post: job.Post{
			Key:   job.PostKey(digest(o.place(), fmt.Sprint(o.host.UID), o.traits.Label, o.traits.Match), o.terms.Users),
			Place: o.place(), Host: o.host.Place.Host, User: o.host.Accounts.Name(o.host.UID),
			Beat: max(interval, leastBeat),
		},
	}
}

func (f *follower) idOf(step plan.Step) string {
	return f.board.Canonical(f.traits.IDOf(step.Subject.Key))
}

// reach moves a job to a stage. The caller holds the lock.
func (f *follower) reach(step plan.Step, stage job.Stage, receipt *job.Receipt) {
	id := f.idOf(step)
	j := f.jobs[id]
	if j == nil {
		j = &followed{step: step}
		f.recallStrays(j)
		f.jobs[id] = j
	}
	if stage == job.Held && j.Receipt != nil {
		j.keepSurvivors()
	}
	if stage == job.Held && j.Stage != job.Held {
		j.runs = seenRuns{}
	}
	changed := j.Stage != stage || receipt != nil
	*j = followed{
		Holding: job.Holding{ID: id, Stage: stage, Receipt: receipt}, step: step, unsent: j.unsent || changed,
		runs: j.runs.with(step), strays: j.strays, lingering: j.lingering, blamed: j.blamed, noted: j.noted,
	}
}

// Stopping implements plan.Follower. A stop that has failed stays on the board while it is tried again.
func (f *follower) Stopping(step plan.Step) plan.Step {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.stops[f.idOf(step)]++
	j := f.jobs[f.idOf(step)]
	step.HadMembers = j != nil && j.Stage == job.Held && len(j.step.Members) > 0
	if j == nil || j.Receipt == nil || !j.Holds() {
		f.reach(step, job.StopBegun, nil)
	}
	step.Doubts = slices.Concat(step.Doubts, f.jobs[f.idOf(step)].strayGaps())
	return step
}

// Stopped implements plan.Follower.
func (f *follower) Stopped(ctx context.Context, step plan.Step, r job.Receipt) {
	superseded := f.superseded(ctx, step, r)
	f.mu.Lock()
	id := f.idOf(step)
	f.stops[id]--
	f.receipts[id] = append(f.receipts[id], r)
	if f.stops[id] <= 0 {
		f.reach(step, job.StopEnded, new(judge.Receipt("", judge.OfParts(false, f.receipts[id]))))
		delete(f.stops, id)
		delete(f.receipts, id)
		delete(f.requeued, id)
	}
	if superseded {
		f.reach(step, job.Held, nil)
	}
	f.mu.Unlock()
	_ = f.send(ctx) // The next pass tries again, and reports a failure.
}

// superseded reports whether a stop has left a later stage or attempt that may have been cancelled too.
// Its receipt would then pass for that one's.
func (f *follower) superseded(ctx context.Context, step plan.Step, r job.Receipt) bool {
	late := f.lookAfter(ctx, step, r)
	f.mu.Lock()
	requeued := f.requeued[f.idOf(step)]
	f.mu.Unlock()
	spared := slices.ContainsFunc(r.Spared, func(p job.Spared) bool { return p.Reason == stop.Unjudged })
	goesOn := spared || len(late.due) > 0 || late.any && requeued || late.err != nil
	return r.Outcome == job.Gone && goesOn && f.asker.askTogether(ctx, step.Subject).Verdict != job.Wanted
}

// Passed implements plan.Follower.
func (f *follower) Passed(ctx context.Context, pass plan.Pass) ([]job.Loss, error) {
	f.warnOfUncovered(pass.Snapshot)
	pass.Found = slices.DeleteFunc(slices.Clone(pass.Found), f.onlyItsDaemonsAreLeft)
	pass.Found = slices.DeleteFunc(pass.Found, f.onlyItsServicesAreLeft)
	err := f.recall(ctx)
	f.judgeLingering(ctx)
	f.followStrays(ctx, pass.Found)
	f.noteStrays()
	f.note(ctx, pass)
	f.inheritHooks(ctx, pass)
	if err != nil {
		return nil, err
	}
	err = f.send(ctx)
	losses, lossErr := f.losses(ctx)
	return losses, errors.Join(err, lossErr)
}

// onlyItsDaemonsAreLeft reports whether all that is found of a job is what its verified stop has spared.
func (f *follower) onlyItsDaemonsAreLeft(step plan.Step) bool {
	if !step.Empty() || step.Target.Run != nil || step.Verdict != job.Ended || f.holderInWindow(step) != nil {
		return false
	}
	r := f.Ledger.Load(f.record(step))
	// A window that has opened since may be a later attempt's.
	isNew := func(p job.Exempt) bool {
		return p.Start > r.VerifiedAt && slices.ContainsFunc(r.Daemons, func(d job.ID) bool { return d.PID == p.PPID })
	}
	return ledger.Cleared(r) && r.Outcome == job.Gone && len(r.Daemons) > 0 && !slices.ContainsFunc(step.Spared, isNew)
}

// onlyItsServicesAreLeft is the same for services and their clients' work, which a pass takes for members.
// They stay spared through a requeue, after which the record has no outcome.
func (f *follower) onlyItsServicesAreLeft(step plan.Step) bool {
	if len(step.Members) == 0 || len(step.Keepers)+len(step.Gaps) > 0 || step.Verdict != job.Ended {
		return false
	}
	r := f.Ledger.Load(f.record(step))
	mayBeWork := func(m job.Member) bool {
		return !slices.Contains(r.Sheltered, m.ID) || slices.Contains(m.Evidence, job.ByClaim) || f.trains(m.Process)
	}
	settled := !r.Owed && len(r.Suspects) == 0 && (r.Outcome == "" || r.Outcome == job.Gone)
	return settled && !slices.ContainsFunc(step.Members, mayBeWork)
}

// warnOfUncovered tells root of the users whose jobs its watch sees, and does not look after.
func (f *follower) warnOfUncovered(snapshot *job.Snapshot) {
	if f.host.UID != 0 || f.terms.Users.All {
		return
	}
	found, _ := f.recognition.Recognise(snapshot) // The pass has reported a failure.
	warned := map[int]bool{}
	for _, p := range snapshot.Processes {
		matches := len(found[p.PID].Evidence) > 0 || f.traits.ByName && p.Tag.Keeper()
		if matches && !f.terms.Users.Take(p) && !warned[p.UID] {
			warned[p.UID] = true
			const text = "%s has jobs that match %s, which this watch does not cover; add --user all, or --user %[1]s"
			f.host.Warn(fmt.Errorf(text, f.host.Accounts.Name(p.UID), f.traits.Label))
		}
	}
}

// recall takes over what this watch had announced before a restart.
func (f *follower) recall(ctx context.Context) error {
	f.sending.Lock()
	defer f.sending.Unlock()
	if f.recalled || !f.terms.Announce {
		return nil
	}
	notice, err := f.board.Own(ctx, f.post)
	f.recalled = err == nil
	f.nextCheck = time.Now().Add(checkEvery * f.post.Beat)
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, h := range notice.Holdings {
		f.takeOver(h)
	}
	return err
}

// takeOver follows a job that only the board knows of. The caller holds the lock.
func (f *follower) takeOver(h job.Holding) {
	if f.jobs[h.ID] == nil {
		j := &followed{Holding: h, step: f.recalledStep(h.ID)}
		f.recallStrays(j)
		f.jobs[h.ID] = j
	}
}

// recalledStep returns the step for a holding. The ledger has its id as the job's processes have spelled it.
func (f *follower) recalledStep(id string) plan.Step {
	for _, spelling := range f.board.Spellings(id) {
		step := f.step(job.Subject{Key: f.traits.KeyOf(spelling)}, nil)
		if r := f.Ledger.Load(f.record(step)); r.Owed || r.Outcome != "" || len(r.Suspects) > 0 {
			return step
		}
	}
	return f.step(job.Subject{Key: f.traits.KeyOf(id)}, nil)
}

// note sets what is known against what a pass has found.
func (f *follower) note(ctx context.Context, pass plan.Pass) {
	f.mu.Lock()
	defer f.mu.Unlock()
	present := map[string]bool{}
	for _, step := range pass.Found {
		j := f.jobs[f.idOf(step)]
		present[f.idOf(step)] = true
		switch {
		case f.stops[f.idOf(step)] > 0 && judge.Requeued(step.Answer):
			f.requeued[f.idOf(step)] = true
		case pass.Stopping(step) || f.stops[f.idOf(step)] > 0:
		// What has an ended job's id after its stop, such as a plot, is not the job, unless it is to be stopped too.
		case step.Verdict != job.Wanted && j != nil && j.Receipt != nil && (j.Holds() || !pass.Owed(step)):
		case step.Verdict == job.Ended && j == nil && !pass.Owed(step) && !job.OwnWorkSpared.In(step.Gaps):
		default:
			f.reach(step, job.Held, nil)
		}
	}
	for id, j := range f.jobs {
		switch {
		case present[id] || f.stops[id] > 0 || pass.Stopping(j.step) || !pass.Snapshot.Complete():
		case j.Stage == job.StopBegun:
			f.endInterrupted(j)
		case j.Stage == job.Held:
			f.leave(ctx, j)
		case f.awaitsSuspects(j):
		case j.leftAt.IsZero() && !j.unsent && len(j.suspects()) == 0:
			delete(f.jobs, id)
		}
	}
}

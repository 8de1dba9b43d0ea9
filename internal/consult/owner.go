// Package consult makes a plan.Owner of any job.Authority. It finds the
// authority's jobs, asks about them, passes cancels on, and keeps the ledger. It
// names no scheduler and no table: each says how it differs in its job.Traits.
package consult

import (
	"cmp"
	"context"
	"slices"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/fleet"
	"github.com/quench-run/quench/internal/host"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/ledger"
	"github.com/quench-run/quench/internal/plan"
	"github.com/quench-run/quench/internal/stop"
)

// earlierSuffix ends the id of what an earlier attempt at a live job has left.
const earlierSuffix = "/earlier"

// Shared is what all authorities of one quench work with.
type Shared struct {
	Stopper stop.Stopper
	Machine *Machine
	Ledger  *ledger.Ledger
	Fleet   *fleet.Client
	// Named owns the jobs of an authority that goes by their names.
	Named plan.Owner
}

// Owner is one authority, and how its jobs are treated.
type Owner struct {
	Shared
	host      *host.Host
	authority job.Authority
	traits    job.Traits
	terms     job.Terms
	asker     *asker
	// recognition holds what the authority made of the latest snapshot.
	recognition *recognition
	history     history
	together    together
}

// New returns the owner of an authority's jobs.
func New(shared Shared, authority job.Authority, terms job.Terms) *Owner {
	traits := authority.Traits()
	shared.Ledger.Admit(traits)
	shared.Machine.nodeDaemons = job.Union(shared.Machine.nodeDaemons, traits.NodeDaemons)
	return &Owner{
		Shared: shared, host: shared.Stopper.Host, authority: authority, traits: traits, terms: terms,
		asker:       newAsker(authority, shared.Machine),
		recognition: newRecognition(authority, shared.Machine),
		together:    together{byRow: map[job.Key]*rowStops{}},
	}
}

// Traits implements plan.Owner.
func (o *Owner) Traits() job.Traits { return o.traits }

// Interest implements plan.Owner.
func (o *Owner) Interest(bool) job.Interest { return o.recognition.interest() }

// Learn implements plan.Learner.
func (o *Owner) Learn(snapshot *job.Snapshot) { _, _ = o.recognition.Recognise(snapshot) } // Find reports a failure.

// Check implements job.Checker.
func (o *Owner) Check(ctx context.Context, hooks bool) error {
	if checker, ok := o.authority.(job.Checker); ok {
		return checker.Check(ctx, hooks)
	}
	return nil
}

// Listen implements job.Notifier, for an authority whose traits say that it notifies.
func (o *Owner) Listen(ctx context.Context, wake func()) error {
	notifier, _ := o.authority.(job.Notifier)
	return notifier.Listen(ctx, wake)
}

// Names implements plan.Owner.
func (o *Owner) Names(snapshot *job.Snapshot, _ bool) (ids []string) {
	if snapshot == nil {
		return nil
	}
	found, _ := o.recognition.Recognise(snapshot) // These are only suggestions.
	for _, subject := range o.subjects(snapshot, found) {
		ids = append(ids, subject.Owner.String())
	}
	return ids
}

// subjects groups the processes that the authority has recognised, lowest PID first.
func (o *Owner) subjects(snapshot *job.Snapshot, found map[int]job.Recognition) (all []job.Subject) {
	index := map[job.Key]int{}
	for _, p := range snapshot.Processes {
		r := found[p.PID]
		if len(r.Evidence) == 0 || !o.terms.Users.Take(p) {
			continue
		}
		if _, seen := index[r.Key]; !seen {
			index[r.Key] = len(all)
			all = append(all, job.Subject{Key: r.Key, Nameless: r.Nameless})
		}
		all[index[r.Key]].Processes = append(all[index[r.Key]].Processes, o.recognition.relabelled(p))
	}
	return all
}

// step returns the step for a subject, with no members yet.
func (o *Owner) step(subject job.Subject, found map[int]job.Recognition) plan.Step {
	rule := attribute.OwnerRule{Key: subject.Key, Want: o.recognition.interest(), Recogniser: o.recognition}
	if !o.traits.Scheduler {
		rule.Launchers = o.Machine.Launchers()
	}
	step := plan.Selected(o.host, subject.Owner.String(), rule.Given(found), o.terms.Users)
	step.Job = job.Job{
		ID: step.ID, Name: subject.Owner.ID, Owner: subject.Owner, Subject: subject,
		Verdict: job.Unknown, UID: o.host.UID,
	}
	if len(subject.Processes) > 0 {
		byStart := func(a, b *job.Process) int { return cmp.Compare(a.Start, b.Start) }
		oldest := slices.MinFunc(subject.Processes, byStart)
		step.UID = oldest.UID
		step.Started = o.host.Processes.Started(oldest.ID)
		step.Command = oldest.Command()
	}
	return o.own(step)
}

// own makes a step this owner's, by its id and subject.
func (o *Owner) own(step plan.Step) plan.Step {
	step.Owner = o
	step.Target.Asker = o.asker
	step.Target.Subject = step.Subject
	if step.Target.Run == nil {
		step.Target.ID = step.ID
		step.Target.Adoption.Selection = o.traits.Identity + "\x00" + o.record(step).Job
	}
	return step
}

// record is the stop record of a job of which nothing is remembered.
func (o *Owner) record(step plan.Step) job.StopRecord {
	r := job.StopRecord{
		Authority: o.traits.Identity, Job: step.Subject.Owner.String(), ID: o.traits.IDOf(step.Subject.Key),
		UID: step.UID, Boot: o.host.Place.Boot,
	}
	if o.traits.Scheduler {
		r.Job = step.ID + " " + step.Subject.Scope + step.Subject.Share
	}
	return r
}

// recognised returns the authority's jobs in a survey, without asking about them.
// With an error, they may be wrong.
func (o *Owner) recognised(s plan.Survey) (steps []plan.Step, err error) {
	found, err := o.recognition.Recognise(s.Snapshot)
	for _, subject := range o.subjects(s.Snapshot, found) {
		steps = append(steps, o.attributed(o.step(subject, found), s))
	}
	return steps, err
}

func (o *Owner) attributed(step plan.Step, s plan.Survey) plan.Step {
	part := s.Snapshot.Beneath(step.Subject.Processes)
	return step.Having(attribute.Members(part, step.Target.Rule, s.Context(o.host, o.terms.Users)))
}

// here scans for the authority's jobs, with the caller spared.
func (o *Owner) here(ctx context.Context) ([]plan.Step, plan.Survey, error) {
	// An authority's own cancel may end a job before the stop sees which devices it holds.
	want := job.Interest{Full: true, Holds: o.host.Devices.Present()}
	snapshot, err := plan.Scan(ctx, o.host, []plan.Owner{o}, want)
	if err != nil {
		return nil, plan.Survey{}, err
	}
	caller, err := o.host.Caller(snapshot.Processes)
	if err != nil {
		return nil, plan.Survey{}, err
	}
	s := plan.Survey{Snapshot: snapshot, Caller: caller, Patient: true}
	o.askHistory(ctx, snapshot)
	steps, err := o.recognised(s)
	return steps, s, err
}

// Find implements plan.Owner. For an authority that goes by names, it returns the
// jobs of their real owner with this one's verdict.
func (o *Owner) Find(ctx context.Context, s plan.Survey) (judged []plan.Step) {
	o.askHistory(ctx, s.Snapshot)
	whole, err := o.recognised(s)
	var steps []plan.Step
	for _, step := range whole {
		steps = append(steps, o.byUser(step, s)...)
	}
	for i, step := range steps {
		steps[i] = o.withWindowsRead(step, s)
	}
	steps = slices.DeleteFunc(steps, o.nothingLeft)
	if o.traits.ByName {
		steps = o.namesakes(ctx, s)
	}
	answers := failAll(len(steps), err)
	if err == nil {
		answers = o.asker.ask(ctx, subjectsOf(steps), s.Patient)
	}
	for i, answer := range answers {
		judged = append(judged, o.answered(steps[i], answer, s)...)
	}
	return judged
}

// withWindowsRead looks again at a job of which only what is in its tmux server is left. Whether that
// counts goes by its GPUs, which a watch does not read in each pass.
func (o *Owner) withWindowsRead(step plan.Step, s plan.Survey) plan.Step {
	if o.traits.Scheduler || !step.Empty() {
		return step
	}
	var read []*job.Process
	for _, spared := range step.Spared {
		if p := *spared.Process; len(attribute.ServersOf(&p, s.Snapshot)) > 0 && !p.IsShell() {
			p.Holds = o.host.Holds(&p)
			read = append(read, &p)
		}
	}
	if !slices.ContainsFunc(read, attribute.MayUseGPU) {
		return step
	}
	part := s.Snapshot.Beneath(step.Subject.Processes).With(read, nil)
	return step.Having(attribute.Members(part, step.Target.Rule, s.Context(o.host, o.terms.Users)))
}

// nothingLeft reports whether a job has no process, not even own work that is spared.
// A scheduler's job lasts for as long as a daemon that it has started, or a holder that may be its own.
func (o *Owner) nothingLeft(step plan.Step) bool {
	keepsIt := func(p job.Exempt) bool {
		return p.Why == job.Shared || p.Why == job.Suspect && attribute.MayUseGPU(p.Process)
	}
	lasts := o.traits.Scheduler && slices.ContainsFunc(step.Spared, keepsIt)
	return step.Empty() && !job.OwnWorkSpared.In(step.Gaps) && !lasts
}

func (o *Owner) namesakes(ctx context.Context, s plan.Survey) (steps []plan.Step) {
	s.Ended = false
	s.Chores = false
	for _, step := range o.Named.Find(ctx, s) {
		run := step.Target.Run
		kept := run != nil && run.Supervisor.PID+run.Guard.PID != 0
		if o.terms.Users.Covers(step.UID) && (kept || !step.Empty()) {
			step.Subject = job.Subject{Key: o.traits.KeyOf(step.Name)}
			steps = append(steps, o.own(step))
		}
	}
	return steps
}

func subjectsOf(steps []plan.Step) []job.Subject {
	subjects := make([]job.Subject, len(steps))
	for i, step := range steps {
		subjects[i] = step.Subject
	}
	return subjects
}

// answered returns a job with its verdict: two jobs, if an earlier attempt has
// left processes beside the current one's.
func (o *Owner) answered(step plan.Step, a job.Answer, s plan.Survey) []plan.Step {
	// A finished job is stopped only for the sake of its GPU.
	if a.Finished && a.Verdict == job.Ended && !o.usesGPU(step) {
		a.Verdict = job.Wanted
	}
	if earlier := a.Earlier; earlier != nil {
		a.Earlier = func(p *job.Process) bool { return earlier(o.recognition.relabelled(p)) }
	}
	step.Answer = a
	step.Verdict = a.Verdict
	step.Why = a.Why
	rule, recognised := step.Target.Rule.(attribute.OwnerRule)
	if !recognised || a.Earlier == nil && (a.Stays == nil || a.Verdict != job.Ended) {
		return []plan.Step{step}
	}
	ofUser := rule.Only
	part := func(only func(*job.Process) bool) plan.Step {
		rule.Only = func(p *job.Process) bool { return (ofUser == nil || ofUser(p)) && (only == nil || only(p)) }
		rule.Stays = a.Stays
		step.Target.Rule = rule
		return o.attributed(step, s)
	}
	parts := []plan.Step{part(nil)}
	if a.Earlier != nil {
		earlier := part(a.Earlier)
		earlier.ID += earlierSuffix
		earlier.Verdict = job.Ended
		earlier.Why = "an earlier attempt; the job is " + a.Why
		parts = []plan.Step{part(func(p *job.Process) bool { return !a.Earlier(p) }), o.own(earlier)}
	}
	return slices.DeleteFunc(parts, o.nothingLeft)
}

func (o *Owner) usesGPU(step plan.Step) bool {
	return slices.ContainsFunc(step.Processes(), o.Machine.UsesGPU)
}

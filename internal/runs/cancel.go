package runs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/control"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/plan"
	"github.com/quench-run/quench/internal/records"
)

// slack covers the steps of a stop that its policy does not time.
const slack = 30 * time.Second

// headStart is the time in which the other runs are asked, before the one that takes this quench with it.
const headStart = 250 * time.Millisecond

// Begin implements plan.Owner. A run is cancelled through its keeper if it has one.
func (o *Owner) Begin(ctx context.Context, steps []plan.Step, steering job.Steering) (tasks []plan.Task) {
	enclosing := job.RunID(o.host.Getenv(job.MarkerVar))
	for _, step := range steps {
		task := o.begin(ctx, step, steering)
		finish := task.Finish
		task.Finish = func(f judge.Facts) job.Receipt {
			if len(steps) > 1 && enclosing != "" && enclosing.Called(step.ID) {
				time.Sleep(headStart)
			}
			return o.signed(finish(f), step.UID)
		}
		tasks = append(tasks, task)
	}
	return tasks
}

func (o *Owner) begin(ctx context.Context, step plan.Step, steering job.Steering) plan.Task {
	if !o.answers(step) {
		return o.takeOver(ctx, step, false, steering)
	}
	request := control.Request{Name: step.Name}
	if step.Target.Run != nil {
		request = control.Request{Tag: tagOf(step.Target), Shown: step.ID}
	}
	return plan.Task{Step: step, Finish: func(f judge.Facts) job.Receipt {
		f.Parts = o.throughKeeper(ctx, step.UID, request, step.Order, steering)
		return judge.Receipt("", f)
	}}
}

// signed says in a receipt whose runs it is about, unless they are the caller's.
func (o *Owner) signed(r job.Receipt, uid int) job.Receipt {
	if uid == o.host.UID || uid == job.NoUID {
		return r
	}
	return judge.OfUser(r, o.host.Accounts.Name(uid))
}

// answers reports whether a keeper may answer for a step's run.
func (o *Owner) answers(step plan.Step) bool {
	run := step.Target.Run
	if run == nil { // It was selected because a keeper listens.
		return true
	}
	if step.Target.Enclosed != nil { // Its keeper cannot see what would end with its container.
		return false
	}
	hash := tagOf(step.Target).NameHash()
	unread := step.Verdict == job.Unknown && o.host.Keepers.Listens(o.host.Address(run.UID, hash))
	return o.mayAsk(hash, step.Order) && (kept(*run) || unread)
}

// mayAsk is false where waiting for the keeper of a run with this name would be waiting for ourselves.
func (o *Owner) mayAsk(nameHash uint32, order plan.Order) bool {
	hookOf := job.RunID(o.host.Getenv(job.HookVar))
	return !order.RanksOnly && (hookOf == "" || job.NameHash(hookOf.Name()) != nameHash)
}

// throughKeeper has the keeper of a user's run cancel it, and takes over if none does.
func (o *Owner) throughKeeper(
	ctx context.Context, uid int, request control.Request, order plan.Order, steering job.Steering,
) []job.Receipt {
	var p plan.Plan
	var askErr, err error
	// A supervisor that has not begun is told to leave. It may begin all the same, and is then asked.
	for try := range 2 {
		var receipt job.Receipt
		receipt, askErr = o.ask(ctx, uid, &request, order, steering)
		if askErr == nil {
			return []job.Receipt{receipt}
		}
		p, err = o.selectAsked(ctx, uid, request, order)
		if try > 0 || !o.dismiss(p.Steps) {
			break
		}
	}
	id := cmp.Or(string(request.Accepted), request.Name, request.Shown, string(request.Tag.ID()))
	if err != nil && !job.IsNotFound(err) {
		return []job.Receipt{judge.Receipt(id, judge.Facts{LastScan: judge.ScanFailed, ScanError: err})}
	}
	if len(p.Steps) == 0 { // A complete scan has found nothing of it.
		return []job.Receipt{judge.Receipt(id, judge.Facts{LastScan: judge.ScanComplete})}
	}
	var tasks []plan.Task
	for _, step := range p.Steps {
		tasks = append(tasks, o.takeOver(ctx, step, errors.Is(askErr, control.ErrSilent), steering))
	}
	return o.executor(steering).Carry(ctx, tasks)
}

// selectAsked returns the runs that a request was for.
func (o *Owner) selectAsked(
	ctx context.Context, uid int, request control.Request, order plan.Order,
) (p plan.Plan, err error) {
	if request.Name != "" {
		p, err = o.selectByScan(ctx, cmp.Or(string(request.Accepted), request.Name), order)
	} else {
		p, err = o.selectByTag(ctx, request.Tag, uid, order)
	}
	if request.Accepted != "" { // Another user may be wearing that run's label.
		p.Steps = slices.DeleteFunc(p.Steps, func(step plan.Step) bool { return step.UID != uid })
	}
	return p, err
}

// dismiss ends the supervisors of those runs that have not begun, and reports whether there were any.
func (o *Owner) dismiss(steps []plan.Step) (found bool) {
	for _, step := range steps {
		if step.NotBegun {
			found = true
			o.Stopper().DismissKeeper(*step.Target.Run)
			o.host.Await(step.Target.Run.Supervisor, keeperWait)
		}
	}
	return found
}

// ask has a run's supervisor cancel it. If the supervisor dies meanwhile, the guard answers in its place.
func (o *Owner) ask(
	ctx context.Context, uid int, request *control.Request, order plan.Order, steering job.Steering,
) (receipt job.Receipt, err error) {
	hash := request.Tag.NameHash()
	if request.Name != "" {
		hash = job.NameHash(request.Name)
	}
	if !o.mayAsk(hash, order) {
		return receipt, control.ErrNobody
	}
	request.Cancel = ending(order).Reason
	request.Override = order.Override
	for range 3 {
		receipt, err = o.askOnce(ctx, o.host.Address(uid, hash), request, steering)
		if !errors.Is(err, control.ErrHungUp) {
			break
		}
	}
	return receipt, err
}

func (o *Owner) askOnce(
	ctx context.Context, a control.Address, request *control.Request, steering job.Steering,
) (job.Receipt, error) {
	call, err := o.host.Keepers.Send(a, *request)
	if err != nil {
		return job.Receipt{}, err
	}
	defer call.Close()
	o.Stopper().WakeKeeper(call.Supervisor())
	run, err := call.Run()
	if err != nil {
		return job.Receipt{}, err
	}
	// A retry must not reach a newer run of the name.
	request.Tag = run.ID.Tag()
	request.Accepted = run.ID
	run.UID = a.UID
	limit := longestStop(o.limited(run), request.Override)
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	receipt, err := call.Receipt(ctx, steering)
	// The keeper is at work and may be within its own limits, so it is left to finish.
	if err != nil && ctx.Err() != nil && a.UID != o.host.UID {
		why := fmt.Errorf("its keeper was still at work after %v, which is as long as root waits", limit)
		return judge.Receipt(string(run.ID), judge.Facts{LastScan: judge.ScanFailed, ScanError: why}), nil
	}
	return receipt, err
}

// longestStop is how long a keeper that is at work may take to end its run.
func longestStop(run job.Run, override job.Override) time.Duration {
	policy := run.Policy.With(override)
	limit := max(policy.Grace, run.Policy.Grace) + 2*max(policy.Timeout, run.Policy.Timeout) + slack
	if run.Nodes != nil { // They are asked a second time.
		limit *= 2
	}
	for _, hook := range []*job.Teardown{run.Teardown, run.BeforeStop} {
		if hook != nil {
			limit += hook.Timeout
		}
	}
	return limit
}

// ending is how a run ends that is stopped under this order.
func ending(order plan.Order) job.Ending {
	e := job.Ending{Reason: cmp.Or(order.Reason, job.ReasonCancelled), ExitCode: job.ExitCancelled, At: time.Now()}
	if e.Reason == job.ReasonSupervisorLost {
		e.ExitCode = job.ExitFailed
	}
	return e
}

// CancelInner implements stop.Nested.
func (o *Owner) CancelInner(
	ctx context.Context, p *job.Process, override job.Override, steering job.Steering,
) job.Receipt {
	parts := o.throughKeeper(ctx, p.UID, control.Request{Tag: p.Tag.Run()}, plan.Order{Override: override}, steering)
	return o.signed(judge.Receipt("", judge.OfParts(false, parts)), p.UID)
}

// PreviewInner implements stop.Nested.
func (o *Owner) PreviewInner(ctx context.Context, p *job.Process, override job.Override) job.Receipt {
	inner, err := o.selectByTag(ctx, p.Tag.Run(), p.UID, plan.Order{Override: override, Shown: true, DryRun: true})
	if err != nil {
		inner.Gaps = append(inner.Gaps, job.ReadFailed.Gap(err.Error()))
	}
	return inner.Look(ctx, o.Stopper()).Preview()
}

// Abandoned implements stop.Nested. The run may be too young to have a record.
func (o *Owner) Abandoned(p *job.Process, snapshot *job.Snapshot) bool {
	if !p.Tag.OfRun() || p.Tag.Role() != job.RoleMember && p.Tag.Role() != job.RoleGuard || !snapshot.Complete() {
		return false
	}
	detached := p.Tag.As(job.RoleDetached)
	if slices.ContainsFunc(snapshot.Processes, func(other *job.Process) bool { return other.Tag == detached }) {
		return false
	}
	recorded := o.load(records.Query{})
	covers := func(run job.Run) bool { return job.Label{UID: run.UID, Tag: run.ID.Tag()}.Covers(p) }
	if i := slices.IndexFunc(recorded, covers); i >= 0 {
		return !recorded[i].Detached && o.host.IsDead(recorded[i].Supervisor)
	}
	// A guard is its supervisor's child for as long as that lives. Any other
	// process may have been spared by a run that is over.
	parent := snapshot.Parent(p)
	return p.Tag.Role() == job.RoleGuard && parent != nil && parent.Tag.Run() != p.Tag.Run()
}

// HandedOver implements stop.Nested.
func (o *Owner) HandedOver(p *job.Process) job.Handover {
	id := p.Marker()
	if id.Tag() != p.Tag {
		return job.Handover{}
	}
	for _, run := range o.load(records.Query{Name: string(id), Closed: true}) {
		if run.UID == p.UID && run.Place == o.host.Place && run.Closed {
			return run.Handover
		}
	}
	return job.Handover{}
}

// Describe implements plan.Describer. Supervisors describe the runs whose records are lost, or not yet complete.
func (o *Owner) Describe(jobs []*job.Job) {
	var all sync.WaitGroup
	for _, j := range jobs {
		starting := j.Run == nil || j.Run.State() == job.Starting
		if j.Owner.Kind == job.KindRun && j.Verdict == job.Wanted && starting {
			all.Go(func() { o.describe(j) })
		}
	}
	all.Wait()
}

func (o *Owner) describe(j *job.Job) {
	tag := job.RunID(j.ID).TagMeant()
	call, err := o.host.Keepers.Send(o.host.Address(j.UID, tag.NameHash()), control.Request{Tag: tag})
	if err != nil {
		return // The process table has said enough.
	}
	defer call.Close()
	if id, _ := o.host.Processes.Identify(call.Supervisor()); o.host.Processes.Suspended(id) {
		return
	}
	if run, err := call.Run(); err == nil {
		j.Run = &run
		j.Command = (&job.Process{Args: run.Command}).Command()
	}
}

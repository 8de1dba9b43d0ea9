package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/plan"
)

// Select plans a cancel. With shown, the plan can be previewed, and covers only
// what that shows. Names that are not found are in the error, beside the plan for the rest.
func (e *Engine) Select(ctx context.Context, request job.CancelRequest, shown bool) (plan.Plan, error) {
	return e.selectFor(ctx, request, plan.Order{Shown: shown})
}

func (e *Engine) selectFor(ctx context.Context, request job.CancelRequest, order plan.Order) (plan.Plan, error) {
	order, err := e.order(request, order)
	if err != nil {
		return plan.Plan{}, err
	}
	var p plan.Plan
	switch {
	case request.GPU != nil:
		p, err = e.selectGPUs(ctx, request, order)
	case request.All || len(request.Patterns) > 0:
		p, err = e.selectRuns(ctx, request.Selection, order)
	case request.Ezpz:
		owner, _, _ := e.claimant(job.Launched, false)
		p, err = owner.Select(ctx, "", order)
	case request.Broad():
		p, err = e.selectByRule(request, order)
	default:
		p, err = e.selectNamed(ctx, request, order)
	}
	byRule := request.Broad() && request.GPU == nil && !request.All && len(request.Patterns) == 0
	if byRule && request.Narrows() && err == nil {
		p, err = e.narrowTrees(ctx, p, request.Narrowing)
	}
	byPID := func(name string) bool { return strings.HasPrefix(name, "pid:") }
	// A PID that has just died may have left orphans, as may a job that no longer matches.
	if request.Broad() || len(request.PIDs) > 0 || slices.ContainsFunc(request.Jobs, byPID) {
		p.Searched = &order.Users
	}
	return e.ready(ctx, p, request.Only, order), err
}

// order checks a request, and completes an order from it.
func (e *Engine) order(request job.CancelRequest, order plan.Order) (plan.Order, error) {
	if err := request.Check(); err != nil {
		return order, err
	}
	users, err := e.Host.Users(request.User)
	switch {
	case err != nil:
		return order, err
	case request.Rows && len(request.Jobs) == 0:
		return order, job.Usage(errors.New("give the id of the row to cancel"))
	case e.Host.UID != 0 && users != (job.Users{UID: e.Host.UID}) && (request.Env != nil || request.Ezpz):
		return order, job.Usage(errors.New("only root can read other users' environments; leave out --user"))
	}
	return plan.Order{
		Users: users, Override: request.Override, Shown: order.Shown || request.DryRun, DryRun: request.DryRun,
		InFleet: request.InFleet, RanksOnly: request.RanksOnly, Follower: request.Follower, Reached: order.Reached,
		Wait: request.Wait,
	}, nil
}

// anyone is whose processes are meant by a selector that says so itself, unless --user narrows it.
func anyone(request job.CancelRequest, order plan.Order) job.Users {
	return job.Users{All: order.Users.All || request.User == "", UID: order.Users.UID}
}

func (e *Engine) selectByRule(request job.CancelRequest, order plan.Order) (plan.Plan, error) {
	var step plan.Step
	switch {
	case request.Env != nil:
		id := "env:" + strings.Join(append([]string{*request.Env}, request.AlsoEnv...), ",")
		step = plan.Selected(e.Host, id, attribute.ForEnv(*request.Env, request.AlsoEnv...), order.Users)
	case request.Text != nil:
		step = plan.Selected(e.Host, "text:"+*request.Text, attribute.TextRule{Text: *request.Text}, order.Users)
	case request.GID != nil:
		id := "gid:" + strconv.Itoa(*request.GID)
		step = plan.Selected(e.Host, id, attribute.GIDRule(*request.GID), anyone(request, order))
	default:
		uid, err := e.Host.Accounts.UID(*request.Account)
		if err == nil && uid == 0 {
			err = errors.New("root's processes are the machine itself; select them another way")
		}
		if err != nil {
			return plan.Plan{}, job.Usage(fmt.Errorf("--account: %w", err))
		}
		step = plan.Selected(e.Host, "account:"+*request.Account, attribute.AccountRule(uid), anyone(request, order))
	}
	return plan.Plan{Steps: []plan.Step{step.Under(order)}}, nil
}

// selectRuns takes the jobs of some users that quench has started, and that are alive or unconcluded here.
func (e *Engine) selectRuns(ctx context.Context, s job.Selection, order plan.Order) (plan.Plan, error) {
	v, err := e.surveyAndObserve(ctx, surveying{owners: e.supervisors(), noDevices: s.Idle == 0, idleness: s.Idle > 0})
	if err != nil {
		return plan.Plan{}, err
	}
	p := plan.Plan{Gaps: v.failedReads()}
	// Another user's run is found only by its processes.
	if v.snapshot.Unsettled && order.Users != (job.Users{UID: e.Host.UID}) {
		const text = "processes were created faster than they could be followed, so a run may have been missed"
		p.Gaps = append(p.Gaps, job.NotAsked.Gap(text))
	}
	// A run that waits to replace another shows nothing of its name but a hash.
	patterns := slices.Clone(s.Patterns)
	for _, step := range v.steps {
		// Every run that is known only by its tag has the same name, which would select them all.
		named := step.Name != job.RunID(step.ID).TagMeant().ID().Name()
		if s.Patterns.Select(&step.Job) && named && !step.NotBegun {
			patterns = append(patterns, step.Name)
		}
	}
	var known []job.RunID
	for _, step := range v.steps {
		// A survey that reads the devices lists their other holders too.
		isRun := step.Job.Owner.Kind == job.KindRun
		selected := isRun && order.Users.Covers(step.UID) && (s.All || patterns.Select(&step.Job))
		if selected && (!step.Empty() || step.Verdict != job.Unknown) {
			takeNarrowed(&p, step.Under(order), s.Narrowing)
		} else if selected && !s.All {
			p.Gaps = append(p.Gaps, job.NotAsked.Gap(step.ID+" was left alone: "+step.Why))
		}
		if selected {
			known = append(known, job.RunID(step.ID))
		}
	}
	if !s.Narrows() {
		p.Newcomers = func(ctx context.Context) []job.Gap { return e.newRuns(ctx, s, order.Users, v) }
		doubted, err := e.stillInDoubt(ctx, s, order, known)
		if err != nil {
			return plan.Plan{}, err
		}
		p.Steps = append(p.Steps, doubted...)
	}
	if order.InFleet {
		return p, nil
	}
	if len(p.Gaps) == 0 {
		err = e.checkMatched(s.Patterns, known)
	}
	p.Gaps = append(p.Gaps, e.onOtherMachines(s)...)
	return p, err
}

// onOtherMachines points out a run that a selection would take, were it not about this machine alone.
func (e *Engine) onOtherMachines(s job.Selection) (gaps []job.Gap) {
	if s.User != "" { // Only the caller's folder is known to be shared.
		return nil
	}
	patterns := job.CancelRequest{Selection: s}.Runs()
	for _, owner := range e.launching(patterns) {
		if run := owner.Elsewhere(patterns); run != nil {
			const text = "this covers only this machine, and %s may still run on %s; --hostfile covers other nodes"
			gaps = append(gaps, job.Remark.Gap(fmt.Sprintf(text, run.ID.Name(), run.Host)))
		}
	}
	return gaps
}

// newRuns names the live runs that a selection matches, and that have begun since it was made.
func (e *Engine) newRuns(ctx context.Context, s job.Selection, users job.Users, before *view) (gaps []job.Gap) {
	v, err := e.survey(ctx, surveying{owners: e.supervisors(), noDevices: true})
	if err == nil {
		err = v.snapshot.Failure()
	}
	if err != nil {
		return []job.Gap{job.NotAsked.Gap("runs that began during the stop could not be looked for: " + err.Error())}
	}
	for _, step := range v.steps {
		selected := users.Covers(step.UID) && (s.All || s.Patterns.Select(&step.Job))
		same := func(other *plan.Step) bool { return job.RunID(other.ID).TagMeant() == job.RunID(step.ID).TagMeant() }
		// One that is ending for any other reason may be restarted.
		ending := step.Run != nil && step.Run.Ending != nil && step.Run.Ending.Reason == job.ReasonCancelled
		lives := step.Verdict == job.Wanted || !step.Empty()
		if selected && lives && !ending && !slices.ContainsFunc(before.steps, same) {
			const text = "%s has begun since the plan was made, and was left running; to stop it, run this again"
			gaps = append(gaps, job.Unproven.Gap(fmt.Sprintf(text, step.Name)))
		}
	}
	return gaps
}

// stillInDoubt returns the selected runs that are over, and whose GPU memory or other nodes were not verified.
// Without them, a cancel that is repeated would say gone.
func (e *Engine) stillInDoubt(
	ctx context.Context, s job.Selection, order plan.Order, taken []job.RunID,
) (steps []plan.Step, err error) {
	v, err := e.survey(ctx, surveying{owners: e.supervisors(), ended: true, noDevices: true})
	if err != nil {
		return nil, err
	}
	for _, step := range v.steps {
		run := step.Run
		if run == nil || !order.Users.Covers(step.UID) || slices.Contains(taken, run.ID) {
			continue
		}
		selected := s.All && judge.Recent(*run, time.Now()) || !s.All && s.Patterns.Select(&step.Job)
		if selected && judge.InDoubt(*run, e.Host.Place) {
			steps = append(steps, step.Under(order))
		}
	}
	return steps, nil
}

// checkMatched refuses a pattern that no run has ever matched, so that a typing mistake is not answered with "gone".
func (e *Engine) checkMatched(patterns job.Patterns, known []job.RunID) error {
	if len(patterns) == 0 {
		return nil
	}
	for _, name := range e.supervisedNames(true) {
		known = append(known, job.RunID(name+"@"))
	}
	for _, pattern := range patterns {
		if !slices.ContainsFunc(known, job.Patterns{pattern}.Match) {
			return job.NotFoundError{Name: pattern, Hint: "no run of yours on this machine matches; see: quench ls -a"}
		}
	}
	return nil
}

// IsPattern reports whether an argument of a cancel is a pattern. A row's id may have brackets too.
func (e *Engine) IsPattern(arg string) bool {
	bareIDs := len(having(e.owners, func(t job.Traits) bool { return t.BareIDs })) > 0
	return job.IsPattern(arg) && (!bareIDs || strings.ContainsAny(arg, "*?"))
}

// fromListing readies a step of a listing for a stop. A listing does not spare
// the caller, so its members may include the caller's other commands.
func fromListing(step plan.Step) plan.Step {
	if step.Target.Run != nil { // Its target has only what its record says.
		return step
	}
	return step.Having(job.Membership{})
}

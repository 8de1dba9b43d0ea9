package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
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
		p, err = e.selectGPU(ctx, *request.GPU, order)
	case request.All:
		p, err = e.selectAll(ctx, order)
	case request.Ezpz:
		owner, _, _ := e.claimant(job.Launched, false)
		p, err = owner.Select(ctx, "", order)
	case request.Broad():
		p, err = e.selectByRule(request, order)
	default:
		p, err = e.selectNamed(ctx, request, order)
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
		key, value, hasValue := strings.Cut(*request.Env, "=")
		rule := attribute.EnvRule{Key: key, Value: value, AnyValue: !hasValue}
		step = plan.Selected(e.Host, "env:"+*request.Env, rule, order.Users)
	case request.Text != nil:
		step = plan.Selected(e.Host, "text:"+*request.Text, attribute.TextRule(*request.Text), order.Users)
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

// selectAll takes every job of some users that quench has started, and that is alive or unconcluded here.
func (e *Engine) selectAll(ctx context.Context, order plan.Order) (plan.Plan, error) {
	v, err := e.survey(ctx, surveying{owners: e.supervisors(), noDevices: true})
	if err != nil {
		return plan.Plan{}, err
	}
	p := plan.Plan{Gaps: v.failedReads()}
	for _, step := range v.steps {
		if order.Users.Covers(step.UID) && (!step.Empty() || step.Verdict != job.Unknown) {
			p.Steps = append(p.Steps, step.Under(order))
		}
	}
	return p, nil
}

// selectGPU takes the jobs that provably use a device.
func (e *Engine) selectGPU(ctx context.Context, name string, order plan.Order) (plan.Plan, error) {
	// An allocation or a launch is too wide a job to stop for the sake of one GPU.
	v, err := e.survey(ctx, surveying{owners: e.supervisors(), devices: true, choosing: true})
	if err != nil {
		return plan.Plan{}, err
	}
	device, err := v.overview(job.Users{}).Device(name)
	if err != nil {
		return plan.Plan{}, err
	}
	if device.Accounting == job.ByDriver && !device.Listed {
		err := fmt.Errorf("the driver cannot say who uses GPU %d; pick from `quench gpu` and use --pid", device.Index)
		return plan.Plan{}, errors.Join(append(v.driverErrors, err)...)
	}
	p := plan.Plan{Gaps: v.failedReads()}
	for _, step := range v.steps {
		switch i := slices.IndexFunc(step.GPUs, func(u job.Use) bool { return u.Index == device.Index }); {
		case i < 0:
		case !order.Users.Covers(step.UID):
			const text = "%s, which belongs to %s, is also on GPU %d and was left alone"
			p.Gaps = append(p.Gaps, job.Remark.Gap(fmt.Sprintf(text, step.ID, step.User, device.Index)))
		case !step.GPUs[i].Proven:
			const text = "%s has GPU %d open, which does not prove that it uses it; to stop it: quench cancel %[1]s"
			p.Gaps = append(p.Gaps, job.Remark.Gap(fmt.Sprintf(text, step.ID, device.Index)))
		default:
			p.Steps = append(p.Steps, fromListing(*step).Under(order))
		}
	}
	if len(p.Steps) == 0 && device.Likely != "" {
		const text = "no job provably uses GPU %d, yet memory on it is unexplained; see: quench gpu"
		p.Gaps = append(p.Gaps, job.Unproven.Gap(fmt.Sprintf(text, device.Index)))
	}
	return p, nil
}

// fromListing readies a step of a listing for a stop. A listing does not spare
// the caller, so its members may include the caller's other commands.
func fromListing(step plan.Step) plan.Step {
	if step.Target.Run != nil { // Its target has only what its record says.
		return step
	}
	return step.Having(job.Membership{})
}

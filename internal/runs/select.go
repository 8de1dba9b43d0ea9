package runs

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/plan"
	"github.com/quench-run/quench/internal/records"
)

// Select implements plan.Owner.
func (o *Owner) Select(ctx context.Context, name string, order plan.Order) (plan.Plan, error) {
	// A live supervisor can be reached without looking at anything else.
	plain := !order.Shown && !order.Users.All && job.CheckName(name) == nil
	hash := job.NameHash(name)
	listens := func(hash uint32) bool { return o.host.Keepers.Listens(o.host.Address(order.Users.UID, hash)) }
	alone := func() bool { return order.Reason == job.ReasonReplaced || !listens(job.ReplacingHash(name)) }
	if plain && o.mayAsk(hash, order) && alone() && listens(hash) {
		step := plan.Step{Job: job.Job{ID: name, Name: name, UID: order.Users.UID}, Owner: o}
		return plan.Plan{Steps: []plan.Step{step.Under(order)}}, nil
	}
	return o.selectByScan(ctx, name, order)
}

// selectByScan returns the runs that a name or id means: those that are active
// here; else one that lives on another host; else the last to have had it.
func (o *Owner) selectByScan(ctx context.Context, name string, order plan.Order) (plan.Plan, error) {
	sightings, snapshot, err := o.scan(ctx, records.Query{Name: name, Closed: true}, order.Users.UID)
	if err != nil {
		return plan.Plan{}, err
	}
	// An id is unique, so it needs no --user.
	users := order.Users
	users.All = users.All || strings.Contains(name, "@") && users.UID == o.host.UID
	var active, past, strangers []plan.Step
	for _, v := range sightings {
		step := o.step(v, snapshot).Under(order)
		switch {
		case !users.Covers(step.UID):
			strangers = append(strangers, step)
		case order.Reason == job.ReasonReplaced && step.NotBegun: // It is the caller, or another replacement.
		case o.active(step):
			active = append(active, step)
		case step.Run != nil || len(step.Spared) > 0:
			past = append(past, step)
		}
	}
	// A label that nothing bears out does not make its wearer a part of another user's run.
	if slices.ContainsFunc(slices.Concat(active, past), proven) && users.All && !order.Users.All {
		active = slices.DeleteFunc(active, func(step plan.Step) bool { return !proven(step) && step.UID != o.host.UID })
	}
	if len(active) > 0 {
		return plan.Plan{Steps: append(active, awaitedByReplacement(active, past)...)}, nil
	}
	if err := snapshot.Failure(); err != nil {
		return plan.Plan{}, fmt.Errorf("look for %s: %w", name, err)
	}
	if order.LiveOnly {
		return plan.Plan{}, job.NotFoundError{Name: name}
	}
	step, err := o.inactive(name, past, strangers, snapshot)
	if err != nil {
		return plan.Plan{}, err
	}
	return plan.Plan{Steps: []plan.Step{step.Under(order)}}, nil
}

// awaitedByReplacement returns the last run of a name, if its nodes are in doubt and its successors have not begun.
func awaitedByReplacement(active, past []plan.Step) []plan.Step {
	if len(past) == 0 || slices.ContainsFunc(active, func(step plan.Step) bool { return !step.NotBegun }) {
		return nil
	}
	if last := latest(past); last.Run != nil && last.Run.Ranks != nil {
		return []plan.Step{last}
	}
	return nil
}

func latest(steps []plan.Step) plan.Step {
	return slices.MaxFunc(steps, func(a, b plan.Step) int { return a.Started.Compare(b.Started) })
}

func proven(step plan.Step) bool { return step.Run != nil || kept(*step.Target.Run) }

// active reports whether a run has processes here, or is this machine's to conclude.
func (o *Owner) active(step plan.Step) bool {
	run := *step.Target.Run
	unconcluded := step.Run != nil && !run.Closed && !judge.Elsewhere(run, o.host.Place)
	return unconcluded || kept(run) || !step.Empty()
}

// inactive returns the run that a name means when none of the caller's is active here.
func (o *Owner) inactive(name string, past, strangers []plan.Step, snapshot *job.Snapshot) (plan.Step, error) {
	// Another container or machine of this name may have it. A run that is over must not hide that.
	if i := slices.IndexFunc(past, func(step plan.Step) bool { return step.Run != nil && !step.Run.Closed }); i >= 0 {
		return past[i], nil
	}
	if v := o.onOtherHosts(records.Query{Name: name}); v != nil {
		return o.step(v, snapshot), nil
	}
	// Root is more likely to mean another user's live run than an old one of its own.
	if len(past) > 0 && (o.host.UID != 0 || !slices.ContainsFunc(strangers, o.active)) {
		return latest(past), nil
	}
	if len(strangers) > 0 {
		user := o.host.Accounts.Name(strangers[len(strangers)-1].UID)
		hint := fmt.Sprintf("%s has a run of that name, which root selects with --user %[1]s", user)
		return plan.Step{}, job.NotFoundError{Name: name, Hint: hint}
	}
	if v := o.onOtherHosts(records.Query{Name: name, Closed: true}); v != nil {
		return o.step(v, snapshot), nil
	}
	return plan.Step{}, job.NotFoundError{Name: name}
}

// onOtherHosts returns a run that another host has recorded in a shared folder.
func (o *Owner) onOtherHosts(q records.Query) *sighting {
	for runs := range o.ofOtherHosts(q) {
		if len(runs) > 0 {
			run := runs[len(runs)-1]
			return &sighting{run: o.sanitised(run), recorded: true, tag: run.ID.Tag()}
		}
	}
	return nil
}

// selectByTag returns the run with this tag that a user has. With job.NoUID, it is the caller.
func (o *Owner) selectByTag(ctx context.Context, tag job.Tag, uid int, order plan.Order) (p plan.Plan, err error) {
	sightings, snapshot, err := o.scan(ctx, records.Query{}, uid)
	if err != nil {
		return p, err
	}
	for _, v := range sightings {
		if v.tag == tag && (v.run.UID == uid || uid == job.NoUID && v.run.UID == o.host.UID) {
			p.Steps = append(p.Steps, o.step(v, snapshot).Under(order))
		}
	}
	if len(p.Steps) == 0 {
		err = snapshot.Failure()
	}
	return p, err
}

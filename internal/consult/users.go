package consult

import (
	"fmt"
	"maps"
	"slices"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/plan"
)

// byUser splits a scheduler's job whose labels several users wear. What one user's
// processes say of the job, such as its cluster, must not decide the fate of another's.
func (o *Owner) byUser(step plan.Step, s plan.Survey) []plan.Step {
	rule, recognised := step.Target.Rule.(attribute.OwnerRule)
	groups := usersOf(step.Subject.Processes, s.Snapshot)
	// Root's processes are believed, so they make no job of their own.
	_, hasRoot := groups[0]
	if !recognised || !o.traits.Scheduler || len(groups) == 1 || len(groups) == 2 && hasRoot {
		return []plan.Step{step}
	}
	var steps []plan.Step
	for _, uid := range slices.Sorted(maps.Keys(groups)) {
		subject := step.Subject
		subject.Processes = groups[uid]
		subject.Share = fmt.Sprint(" of user ", uid)
		part := o.step(subject, nil)
		rule.Only = func(p *job.Process) bool { return p.UID == uid }
		part.Target.Rule = rule
		steps = append(steps, o.attributed(part, s))
	}
	return steps
}

// usersOf groups a job's processes by user. One that descends from another goes with that.
func usersOf(processes []*job.Process, snapshot *job.Snapshot) map[int][]*job.Process {
	inJob := map[*job.Process]bool{}
	for _, p := range processes {
		inJob[p] = true
	}
	groups := map[int][]*job.Process{}
	for _, p := range processes {
		top := p
		for inJob[snapshot.Parent(top)] {
			top = snapshot.Parent(top)
		}
		groups[top.UID] = append(groups[top.UID], p)
	}
	return groups
}

// userLeftOut returns the name of a job's user if --user has named another, or else "". The scheduler's own
// cancel would end the job all the same. Without that flag, the scheduler decides whose jobs a user may cancel.
func (o *Owner) userLeftOut(r job.Resolution) string {
	if o.terms.Users.All || o.host.UID != 0 && o.terms.Users.UID == o.host.UID {
		return ""
	}
	for _, user := range r.Users {
		uid, err := o.host.Accounts.UID(user)
		switch {
		case user == "":
		case err != nil:
			return user
		case uid != o.terms.Users.UID:
			return o.host.Accounts.Name(uid)
		}
	}
	return ""
}

package plan

import (
	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/host"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/stop"
)

// Selected returns the step that stops all that a rule selects.
func Selected(h *host.Host, id string, rule attribute.Rule, users job.Users) Step {
	return Step{Job: job.Job{ID: id}, Target: stop.Target{
		ID: id, Rule: rule, Users: users, Policy: h.Policy, Grant: stop.Named,
		Adoption: attribute.Adoption{Selection: id},
	}}
}

// Context is what attribution needs to find these users' jobs in a survey.
func (s Survey) Context(h *host.Host, users job.Users) attribute.Context {
	return attribute.Context{Caller: s.Caller, Users: users, Daemons: h.Policy.Daemons}
}

// Having returns the step with the members that a survey has found.
func (s Step) Having(m job.Membership) Step {
	s.Membership = m
	s.Target.Seen = stop.Seen(m)
	s.Target.Inside = m.Inside
	return s
}

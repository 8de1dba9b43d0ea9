package runs

import (
	"context"
	"slices"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/engines"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
)

// containerInterest covers the processes of the containers in a run's record.
func containerInterest(run job.Run) (want job.Interest) {
	if len(run.Containers)+len(run.Execs) > 0 {
		want.CgroupText = []string{string(job.Docker)}
	}
	return want
}

// contained returns what a run has in the containers of a snapshot, for a listing.
func (o *Owner) contained(run *job.Run, snapshot *job.Snapshot) attribute.Contained {
	if len(run.Containers)+len(run.Execs) == 0 {
		return attribute.Contained{}
	}
	c := attribute.ContainedIn(run)
	var starts []job.Started
	var containers []job.Container
	for _, start := range run.Containers {
		if slices.ContainsFunc(snapshot.Processes, func(p *job.Process) bool { return p.Container.ID == start.ID }) {
			starts = append(starts, start)
			containers = append(containers, start.Container)
		}
	}
	for i, state := range o.host.Engines.Inspect(context.Background(), containers) {
		c.Whole[starts[i].ID] = state.Err != nil || judge.StillStarted(starts[i], state)
	}
	return c
}

// isEnclosed reports whether a supervisor is in a PID namespace or a container that this quench is not in.
func (o *Owner) isEnclosed(supervisor *job.Process) bool {
	if supervisor.InnerPID != 0 || supervisor.Container.ID == "" {
		return supervisor.InnerPID != 0
	}
	self, _ := o.host.Read(o.host.Self.PID)
	return self != nil && self.Container.ID != supervisor.Container.ID
}

// withOwnContainers leaves in a record only the containers that mean something here. Root
// asks about another user's with that user's rights, since the record may name any.
func (o *Owner) withOwnContainers(run job.Run) job.Run {
	if run.Place != o.host.Place {
		run.Relay = job.Relay{}
		run.Containers = nil
		run.Execs = nil
	}
	run.Containers = slices.Clone(run.Containers)
	run.Execs = slices.Clone(run.Execs)
	invalid := func(c job.Container) bool { return c.Engine != job.Docker || !c.Valid() }
	run.Containers = slices.DeleteFunc(run.Containers, func(c job.Started) bool { return invalid(c.Container) })
	run.Execs = slices.DeleteFunc(run.Execs, func(e job.Exec) bool { return invalid(e.Container) })
	if run.UID != o.host.UID {
		for i := range run.Containers {
			run.Containers[i].For = run.UID
		}
		for i := range run.Execs {
			run.Execs[i].For = run.UID
		}
	}
	return run
}

// releaseContainers forgets the containers of a run that is clear, unless their engine has failed to stop them.
func (c *conclusion) releaseContainers() {
	if !job.EngineFailed.In(c.Facts.Gaps) {
		c.Run.Containers = nil
		c.Run.Execs = nil
	}
	if !c.KeepOpen && c.Run.UID == c.host.UID {
		engines.Retire(c.Run.Relay, len(c.Facts.Spared) > 0)
	}
}

// IsMember implements launch.Services. It reads only the process and its ancestors, and not the whole table.
func (s services) IsMember(run job.Run, pid int) (bool, error) {
	mayBeMember := func(pid int) bool { return pid > 1 && pid != s.host.Self.PID }
	if !mayBeMember(pid) {
		return false, nil
	}
	p, err := s.host.Read(pid)
	if p == nil {
		return false, err
	}
	parentOf := func(child *job.Process) (parent *job.Process) {
		if mayBeMember(child.PPID) {
			parent, err = s.host.Read(child.PPID)
		}
		return parent
	}
	line := slices.AppendSeq([]*job.Process{p}, p.Ancestors(parentOf))
	if err != nil {
		return false, err
	}
	self, err := s.host.Read(s.host.Self.PID)
	if self == nil {
		return false, err
	}
	target := s.target(&run, run.ID.Tag(), run.Policy)
	context := s.listing(target)
	context.Daemons = slices.Concat(context.Daemons, run.Policy.Daemons)
	context.IncludeShared = run.Policy.IncludeShared
	found := attribute.Members(job.NewSnapshot(append(line, self)), target.Rule, context)
	return slices.ContainsFunc(found.Members, func(m job.Member) bool { return m.PID == pid }), nil
}

// Now implements launch.Services.
func (s services) Now() uint64 { return s.host.Processes.Now() }

// Relay implements launch.Services.
func (s services) Relay(w engines.Witness, account *job.Account) (*engines.Relay, error) {
	return s.host.Engines.Relay(w, account)
}

package runs

import (
	"context"
	"path"
	"slices"
	"time"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/plan"
	"github.com/quench-run/quench/internal/stop"
)

// target selects a run's processes.
func (o *Owner) target(run *job.Run, tag job.Tag, policy job.Policy) stop.Target {
	users := job.Users{All: true}
	if run.UID != o.host.UID {
		users = job.Users{UID: run.UID}
	}
	id := run.ID
	if id == "" {
		id = tag.ID()
	}
	var unfinished []job.RunID
	if run.Receipt != nil && run.Place == o.host.Place {
		unfinished = run.Receipt.OpenInside(string(id))
	}
	return stop.Target{
		ID: string(id), Users: users, Policy: policy, Grant: stop.Named, Run: run, Handover: run.Handover,
		Seen: o.survivors(*run, users), UID: run.UID, Unfinished: unfinished, Containers: run.Containers,
		Rule: attribute.RunRule{
			Run: *run, Tag: tag, Launchers: o.Launchers, MarkerOnly: o.markerOnly(*run), GoneAt: o.goneAt(*run),
		},
	}
}

// goneAt is as in attribute.RunRule.
func (o *Owner) goneAt(run job.Run) uint64 {
	mayHaveLooked := run.Place == o.host.Place || run.HadNodes
	if !mayHaveLooked || !run.Closed || run.Cleared.IsZero() || run.Receipt == nil || run.Receipt.Outcome != job.Gone {
		return 0
	}
	// Both times are rounded, and what has started just afterwards must not seem to be older.
	const rounding = 2
	now, ago := o.host.Processes.Now(), uint64(max(0, time.Since(run.Cleared)/job.Tick))+rounding
	return now - min(ago, now-1) // A run from before this boot has gone before its first tick.
}

// survivors returns the members that have outlived an earlier stop. Without a tag,
// nothing else may tie them to the run. Its record speaks only for these users' processes.
func (o *Owner) survivors(run job.Run, users job.Users) (members []job.Member) {
	if run.Receipt == nil || run.Place != o.host.Place {
		return nil
	}
	for _, s := range run.Receipt.Survivors {
		id := job.ID{PID: s.PID, Start: s.Start}
		if s.Host != "" || s.Job != string(run.ID) || o.host.IsDead(id) {
			continue
		}
		p, _ := o.host.Read(id.PID)
		if p == nil && users.All {
			p = &job.Process{ID: id, UID: job.NoUID}
		}
		if p != nil && p.ID == id && users.Covers(p.UID) {
			members = append(members, job.Member{Process: p, Evidence: s.Evidence})
		}
	}
	return members
}

// tagOf returns the tag of a target's run.
func tagOf(target stop.Target) job.Tag {
	rule, _ := target.Rule.(attribute.RunRule)
	return rule.Tag
}

// markerOnly reports whether an open record leaves nothing but the marker to find the run's processes by.
func (o *Owner) markerOnly(run job.Run) bool {
	if run.Closed || len(run.Layers) == 0 {
		return false
	}
	return run.Place != o.host.Place || !slices.ContainsFunc(run.Layers, func(l job.Layer) bool {
		return l != job.LayerMarker && (l != job.LayerSubreaper || run.Supervisor.PID != 0)
	})
}

// step attributes and judges a run.
func (o *Owner) step(v *sighting, snapshot *job.Snapshot) plan.Step {
	id := v.id()
	v.run = o.completed(v, snapshot)
	run, policy := &v.run, o.host.Policy
	j := job.Job{
		ID: string(id), Name: id.Name(), Owner: job.OwnerID{Kind: job.KindRun, ID: id.Name()}, UID: run.UID,
		Started: run.Started, Command: (&job.Process{Args: run.Command}).Command(),
	}
	if v.recorded {
		j.Run = run
		policy = run.Policy
	} else {
		j.Started = o.host.Processes.Started(v.own()[0].ID)
	}
	facts := judge.RunFacts{
		Record: j.Run, Supervisor: v.supervisor, Guard: run.Guard.PID != 0, Disowned: v.disowned, Here: o.host.Place,
	}
	j.Verdict, j.Why = judge.Run(facts)
	step := plan.Step{Job: j, Owner: o, Target: o.target(run, v.tag, policy)}
	if supervisor := snapshot.Get(run.Supervisor.PID); supervisor != nil && o.isEnclosed(supervisor) {
		step.Target.Enclosed = supervisor
	}
	if run.Closed && run.Ranks != nil && run.Place == o.host.Place {
		step.Why += "; nodes in doubt"
		if run.UID == o.host.UID {
			step.Doubts = []job.Gap{job.Remark.Gap("the other nodes of " + id.Name() + " are asked again")}
		}
	}
	if run.Closed && len(v.marked) == 0 {
		return step
	}
	seeds, c := slices.Clone(v.marked), o.listing(step.Target)
	c.Contained = o.contained(run, snapshot)
	for _, p := range snapshot.Processes {
		named := p.ID == run.Main || p.ID == run.Supervisor || slices.Contains(p.RunCgroups, run.Cgroup)
		contained := p.Container.ID != "" && len(run.Containers)+len(run.Execs) > 0
		if named || contained || run.TrackGID != nil || run.AccountUID != nil {
			seeds = append(seeds, p)
		}
	}
	step.Membership = attribute.Members(snapshot.Beneath(seeds), step.Target.Rule, c)
	step.NotBegun = !v.recorded && step.Empty() && run.Supervisor.PID != 0 && run.Guard.PID == 0
	if step.NotBegun {
		step.Why = "starting"
	}
	return step
}

// listing is the context of a look that stops nothing, and so has no caller to protect.
func (o *Owner) listing(target stop.Target) attribute.Context {
	return attribute.Context{
		Caller: job.Caller{Self: o.host.Self, Keeper: o.host.Keeper}, Users: target.Users,
		Daemons: o.host.Policy.Daemons, Handover: target.Handover,
	}
}

// completed returns a sighting's run, with what its processes tell where the record does not.
func (o *Owner) completed(v *sighting, snapshot *job.Snapshot) job.Run {
	run := v.run
	if run.Origin == "" {
		run.Origin = o.guessOrigin(v, snapshot)
	}
	if v.recorded || v.supervisor == job.Alive {
		return run
	}
	// When the job ended is lost, so a shared daemon casts doubt from its birth.
	for _, p := range v.own() {
		if attribute.SharedDaemon(p, o.host.Policy.Daemons) && (run.SparedAt == 0 || p.Start < run.SparedAt) {
			run.SparedAt = p.Start
			run.Guessed = true
		}
	}
	return run
}

// guessOrigin is for a run that an earlier release has started, or whose record is lost.
func (o *Owner) guessOrigin(v *sighting, snapshot *job.Snapshot) job.Origin {
	oldest := snapshot.Get(v.run.Supervisor.PID)
	for _, p := range v.own() {
		if p.Tag.Run() == v.tag && p.Env != "" && (oldest == nil || p.Start < oldest.Start) {
			oldest = p
		}
	}
	switch {
	case oldest != nil:
		return job.NewOrigin(v.id(), oldest.Env.Get, o.Launchers)
	// Nothing says that it began in a scheduler's job, so no such job is taken for its own.
	case v.recorded && (v.run.Closed || v.run.Host == o.host.Place.Host):
		return job.Origin(v.id())
	}
	return ""
}

// ladderGaps returns the gaps that are particular to the stop of a run.
func (o *Owner) ladderGaps(ctx context.Context, target stop.Target, f judge.Facts) (gaps []job.Gap) {
	run := *target.Run
	if e := run.Ending; e != nil && e.Reason == job.ReasonExited && e.ExitCode > 128 && len(run.Command) > 0 {
		// Its main process was killed before the stop began.
		gaps = stop.HandOffs(&job.Process{Comm: path.Base(run.Command[0]), Args: run.Command}, &run)
	}
	if run.Place == o.host.Place && o.markerOnly(run) {
		gaps = append(gaps, job.Remark.Gap("only the marker was left to find "+target.ID+
			" by, so an orphan that cleared its environment would be missed; see: quench doctor"))
	}
	if judge.Cleared(f) {
		gaps = append(gaps, o.shedGaps(ctx, run)...)
	}
	if !run.Closed {
		gaps = append(gaps, judge.DesertedGaps(run, o.host.Place)...)
	}
	if run.Guessed && slices.ContainsFunc(f.Spared, func(p job.Exempt) bool { return p.Why == job.Bystander }) {
		gaps = append(gaps, job.Unproven.Gap("without the record of "+target.ID+", quench cannot tell its later "+
			"processes from a shared daemon's; check those that were spared, or add --include-shared"))
	}
	return gaps
}

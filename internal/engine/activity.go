package engine

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/plan"
)

// viewsKept is how many observations one first process may have. Commands draw a job's bounds in different ways.
const viewsKept = 3

// observe measures some jobs of a view against what earlier listings have stored, and stores what it sees.
func (e *Engine) observe(v *view, jobs []*job.Job) error {
	jobs = slices.DeleteFunc(slices.Clone(jobs), func(j *job.Job) bool { return len(j.Members) == 0 })
	if len(jobs) == 0 {
		return nil
	}
	stored, err := e.Host.Store.Observations(e.Host.Place)
	before := map[string]*job.Observation{}
	for i, o := range stored {
		before[o.Members] = &stored[i]
	}
	var kept []job.Observation
	changed, listed := false, v.jobsByPID()
	for _, j := range jobs {
		processes := v.withInnerWork(j)
		now, work := v.measure(j, processes)
		var keep job.Observation
		j.Activity, keep = judge.Idleness(before[now.Members], now, work)
		runs := v.runsEndingWith(j, processes, listed)
		switch {
		case attribute.Spans(runs, processes, e.Host.Place):
			j.Activity = judge.OfOneNode(j.Activity)
		case attribute.HasUnseenContainer(runs, processes):
			j.Activity = judge.OutsideContainers(j.Activity)
		case attribute.LacksRanks(processes):
			j.Activity = judge.OfSomeRanks(j.Activity)
		}
		changed = changed || before[now.Members] == nil || *before[now.Members] != keep
		kept = append(kept, keep)
	}
	if err == nil && changed {
		err = e.Host.Store.SaveObservations(e.Host.Place, e.current(append(kept, stored...)))
	}
	if err != nil {
		return fmt.Errorf("idle time cannot be measured: %w", err)
	}
	return nil
}

// current keeps the first of each job's observations, unless that job has ended.
func (e *Engine) current(observations []job.Observation) []job.Observation {
	seen, views := map[string]bool{}, map[job.ID]int{}
	return slices.DeleteFunc(observations, func(o job.Observation) bool {
		if seen[o.Members] {
			return true
		}
		seen[o.Members] = true
		views[o.Root]++
		return views[o.Root] > viewsKept || e.Host.IsDead(o.Root)
	})
}

// withInnerWork returns a job's members, and the processes of the runs inside it, which would be stopped with it.
func (v *view) withInnerWork(j *job.Job) (processes []*job.Process) {
	all := innerWork(v.snapshot, j.Keepers)
	for _, m := range j.Members {
		all = append(all, m.Process)
	}
	listed := make(map[job.ID]bool, len(all))
	for _, p := range all {
		if !listed[p.ID] {
			listed[p.ID] = true
			processes = append(processes, p)
		}
	}
	return processes
}

// runsEndingWith returns the runs that a job is, has inside it, or is a part of. listed has the job of each PID.
func (v *view) runsEndingWith(j *job.Job, processes []*job.Process, listed map[int]*plan.Step) (runs []*job.Job) {
	if j.Run != nil {
		runs = append(runs, j)
	}
	add := func(step *plan.Step) {
		if step != nil && step.Run != nil && !slices.Contains(runs, &step.Job) {
			runs = append(runs, &step.Job)
		}
	}
	for _, p := range processes {
		add(listed[p.PID])
	}
	// A run may be waiting for the one inside it, and end with that.
	above := map[job.ID]bool{}
	for _, run := range runs {
		if supervisor := v.snapshot.Get(run.Run.Supervisor.PID); supervisor != nil {
			for p := range supervisor.Ancestors(v.snapshot.Parent) {
				above[p.ID] = true
			}
		}
	}
	for _, step := range v.steps {
		if step.Run != nil && above[step.Run.Supervisor] {
			add(step)
		}
	}
	return runs
}

// measure observes a job that has these processes.
func (v *view) measure(j *job.Job, processes []*job.Process) (job.Observation, judge.GPUWork) {
	isMember := make(map[job.ID]bool, len(processes))
	for _, p := range processes {
		isMember[p.ID] = true
	}
	ofJob := func(id job.ID) bool { return isMember[id] }
	// A job that the driver lists on some GPUs has only opened the rest.
	listed := slices.ContainsFunc(v.devices, func(o job.Occupancy) bool {
		return slices.ContainsFunc(o.Holders, func(h job.Holder) bool { return h.Listed && ofJob(h.ID) })
	})
	var bytes int64
	work := judge.GPUQuiet
	for _, o := range v.devices {
		for _, h := range o.Holders {
			if ofJob(h.ID) && (h.Listed || !listed) {
				bytes += job.OrZero(h.Bytes)
				work = max(work, judge.WorkOn(&o.Device, ofJob))
			}
		}
	}
	inside := v.snapshot.Beneath(j.Keepers)
	// A run with no process is between two attempts, whose work no observation may have seen.
	waits := func(s *plan.Step) bool {
		return s.Run != nil && (s.Run.Waiting != "" || s.Empty()) && inside.Has(s.Run.Supervisor)
	}
	innerRunWaits := len(j.Keepers) > 0 && slices.ContainsFunc(v.steps, waits)
	if innerRunWaits || slices.ContainsFunc(processes, attribute.WaitsForRuns) {
		work = judge.GPUBusy
	}
	return job.Observe(processes, bytes, v.began), work
}

// innerWork returns the processes of the runs that have these keepers.
func innerWork(snapshot *job.Snapshot, keepers []*job.Process) []*job.Process {
	isKeeper := func(p *job.Process) bool { return p.Tag.Keeper() }
	return slices.DeleteFunc(slices.Clone(snapshot.Beneath(keepers).Processes), isKeeper)
}

func (v *view) jobs() []*job.Job {
	jobs := make([]*job.Job, len(v.steps))
	for i, step := range v.steps {
		jobs[i] = &step.Job
	}
	return jobs
}

// passes reports whether a narrowing keeps a job. If only time can tell, it adds to a plan when to ask again.
func passes(n job.Narrowing, j *job.Job, p *plan.Plan) bool {
	if n.Narrows() && j.Run != nil && j.Run.Waiting != "" { // It is neither old nor idle before it has begun.
		return false
	}
	ok, later := judge.Passes(n, time.Since(j.Began()), j.Activity)
	if later != "" {
		p.Gaps = append(p.Gaps, job.Remark.Gap(j.Label()+" "+later))
	}
	return ok
}

// takeNarrowed adds a job of a listing to a plan, if a narrowing keeps it.
func takeNarrowed(p *plan.Plan, step plan.Step, n job.Narrowing) bool {
	if !passes(n, &step.Job, p) {
		return false
	}
	if n.Idle > 0 {
		step.Quiet = []job.Job{step.Job}
	}
	p.Steps = append(p.Steps, fromListing(step))
	return true
}

// narrowTrees narrows the steps of a selection by rule. It judges each topmost match by its own age, and
// by the idleness of the whole job that it is a part of. Its descendants go with it, as they always do.
func (e *Engine) narrowTrees(ctx context.Context, p plan.Plan, n job.Narrowing) (plan.Plan, error) {
	matches := p.Steps[0]
	rule := matches.Target.Rule
	v, err := e.survey(ctx, surveying{
		owners: e.supervisors(), also: rule.Interest(), noDevices: n.Idle == 0, idleness: n.Idle > 0,
	})
	if err != nil {
		return plan.Plan{}, err
	}
	caller, err := e.Host.Caller(v.snapshot.Processes)
	if err != nil {
		return plan.Plan{}, err
	}
	found := attribute.Members(v.snapshot, rule, plan.Survey{Caller: caller}.Context(e.Host, matches.Target.Users))
	trees := e.trees(v, found)
	p = plan.Plan{Gaps: plan.Unseen(v.snapshot, matches.Target.Users, nil)}
	if n.Idle > 0 {
		err = e.observe(v, trees)
	}
	if err != nil {
		return plan.Plan{}, err
	}
	var roots []job.ID
	for _, tree := range trees {
		if passes(n, tree, &p) {
			roots = append(roots, tree.Root)
			matches.Quiet = append(matches.Quiet, *tree)
		}
	}
	if n.Idle == 0 {
		matches.Quiet = nil
	}
	matches.Target.Rule = attribute.Narrowed(rule, roots)
	// Another selection by the same rule must not take what this one has tagged for its own.
	matches.Target.Adoption.Selection += fmt.Sprint(roots)
	p.Steps = []plan.Step{matches}
	return p, nil
}

// trees returns a job for each topmost match. It has the members and inner runs of the listed jobs that it is in, too.
func (e *Engine) trees(v *view, found job.Membership) (trees []*job.Job) {
	matched, listed := map[job.ID]bool{}, v.jobsByPID()
	for _, id := range found.IDs() {
		matched[id] = true
	}
	for _, id := range found.IDs() {
		top := v.snapshot.Get(id.PID)
		if parent := v.snapshot.Parent(top); parent != nil && matched[parent.ID] {
			continue
		}
		tree := &job.Job{ID: job.PIDJob(top.PID), Name: top.Comm, Root: id, Started: e.Host.Processes.Started(id)}
		supervised := func(s *plan.Step) bool { return s.Run != nil && s.Run.Supervisor == id }
		if i := slices.IndexFunc(v.steps, supervised); i >= 0 {
			tree.Run = v.steps[i].Run
		}
		members, wholes := map[job.ID]job.Member{}, map[*plan.Step]bool{}
		for _, p := range v.snapshot.Beneath([]*job.Process{top}).Processes {
			if p.Tag.Keeper() {
				tree.Keepers = append(tree.Keepers, p)
			} else {
				members[p.ID] = job.Member{Process: p}
			}
			if whole := listed[p.PID]; whole != nil && !wholes[whole] {
				wholes[whole] = true
				for _, m := range whole.Members {
					members[m.ID] = m
				}
				tree.Keepers = append(tree.Keepers, whole.Keepers...)
			}
		}
		tree.Members = slices.Collect(maps.Values(members))
		trees = append(trees, tree)
	}
	return trees
}

// stillIdle leaves out the steps whose jobs have woken since they were chosen, as one may while the question is open.
func (e *Engine) stillIdle(ctx context.Context, p plan.Plan) plan.Plan {
	var gaps []job.Gap
	p.Steps = slices.DeleteFunc(slices.Clone(p.Steps), func(step plan.Step) bool {
		i := slices.IndexFunc(step.Quiet, func(j job.Job) bool { return e.woken(ctx, j) })
		if i >= 0 {
			text := step.Quiet[i].Label() + " is no longer known to be idle, so " + step.ID + " was left alone"
			gaps = append(gaps, job.NewcomerSpared.Gap(text))
		}
		return i >= 0
	})
	p.Gaps = slices.Concat(p.Gaps, gaps)
	return p
}

func (e *Engine) woken(ctx context.Context, j job.Job) bool {
	before, now := j.Activity.Now, e.Host.Processes.Now()
	ids := j.IDs()
	snapshot, err := e.Host.Processes.Scan(ctx, attribute.RootsRule(ids).Interest())
	if err != nil || snapshot.Failure() != nil {
		return true
	}
	for _, p := range innerWork(snapshot, j.Keepers) {
		ids = append(ids, p.ID)
	}
	processes := slices.DeleteFunc(slices.Clone(snapshot.Processes), func(p *job.Process) bool {
		return p.Tag.Keeper() || p.Start <= before.At && !slices.Contains(ids, p.ID)
	})
	return len(processes) > 0 && !judge.Quiet(before, job.Observe(processes, before.GPUBytes, now))
}

package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/authority/ray"
	"github.com/quench-run/quench/internal/authority/rows"
	"github.com/quench-run/quench/internal/authority/slurm"
	"github.com/quench-run/quench/internal/fleet"
	"github.com/quench-run/quench/internal/job"
)

// followWait is how long a node waits for a cancel made elsewhere to show.
const followWait = 45 * time.Second

// cancelJob cancels one job by the name or id that `ls` gives it.
func (e *Engine) cancelJob(name string, request Request, users job.Users, c cancelling) (job.Receipt, error) {
	if l, id := e.schedulerOf(name); l != nil && !request.Rows {
		// Slurm is told only after every node has finished: see finishSlurm.
		return e.cancelScheduled(l, id, request.Follower || c.barrier != nil && l.scheduler.Kind() == slurm.Kind, c)
	}
	tables := slices.DeleteFunc(slices.Clone(e.lanes), func(l *lane) bool { return l.table == nil })
	prefix := func(l *lane) string { return l.table.KeyOf("").Owner.String() }
	meant := slices.DeleteFunc(slices.Clone(tables), func(l *lane) bool { return !strings.HasPrefix(name, prefix(l)) || name == prefix(l) })
	// A table that could not be opened may be the one that is meant.
	configured := e.authorities.Tables
	namesakes := slices.DeleteFunc(slices.Clone(configured), func(t job.Table) bool {
		return len(meant) != 1 || (&rows.Table{Table: t}).Label() != meant[0].label
	})
	switch {
	case len(meant) == 1 && len(namesakes) == 1:
		return e.cancelRow(meant[0], strings.TrimPrefix(name, prefix(meant[0])), request.Follower, c)
	case len(meant) > 0 || request.Rows && len(tables) != 1:
		return job.Receipt{}, Usage(fmt.Errorf("%s may be in several of the configured tables; choose one with --table and --db", name))
	case request.Rows:
		return e.cancelRow(tables[0], name, request.Follower, c)
	case name == ezpzJob || strings.HasSuffix(name, earlierSuffix):
		return e.cancelListed(name, users, c)
	case len(tables) != 1 || len(configured) != 1 || tables[0].table.Table.Table == "" || c.ranksOnly:
		return e.cancelNamed(name, users, c)
	}
	// With one table in the configuration, a name may be a run, a row or both.
	l := tables[0]
	if !l.table.ByName() && slices.Contains(e.RunNames(false), job.RunID(name).Name()) {
		return e.cancelNamed(name, users, c)
	}
	c.rowOptional = true
	receipt, err := e.cancelRow(l, name, request.Follower, c)
	if _, notFound := errors.AsType[NotFoundError](err); notFound {
		return e.cancelNamed(name, users, c)
	}
	return receipt, err
}

// cancelListed cancels a job that only a survey can find.
func (e *Engine) cancelListed(id string, users job.Users, c cancelling) (job.Receipt, error) {
	v, err := e.survey(surveying{sweep: true, noDevices: true})
	if err != nil {
		return job.Receipt{}, err
	}
	jobs := slices.DeleteFunc(v.jobs, func(f *found) bool { return f.ID != id || f.lane == nil && !users.Covers(f.UID) })
	if len(jobs) == 0 {
		return e.cancelNamed(id, users, c)
	}
	return e.stopFound(jobs, c), nil
}

// cancelRow does both halves: it updates the row, and stops the processes.
func (e *Engine) cancelRow(l *lane, id string, follower bool, c cancelling) (job.Receipt, error) {
	// The processes are found first, since a worker may react to the row.
	jobs, err := e.jobsOfRow(l, id)
	if err != nil {
		return job.Receipt{}, err
	}
	var was, status string
	if c.dryRun || follower {
		err = l.table.Check(context.Background())
	} else {
		was, status, err = l.table.Cancel(context.Background(), id)
	}
	if _, wrong := errors.AsType[rows.MisconfiguredError](err); wrong && !c.rowOptional {
		return job.Receipt{}, Usage(err)
	}
	missing := errors.Is(err, job.ErrNoSuchJob)
	if len(jobs) == 0 && (missing || follower || c.dryRun && c.rowOptional) {
		return merged(nil, c.dryRun), NotFoundError{id, "neither " + l.label + " nor any process here has that id"}
	}
	receipt := e.stopFound(jobs, c)
	if e.noteExcluded(l, id, len(jobs) > 0, &receipt); len(jobs) == 0 {
		receipt.Jobs = append(receipt.Jobs, job.Result{ID: l.table.KeyOf(id).Owner.String(), Outcome: receipt.Outcome})
	}
	switch {
	case follower || c.dryRun && err == nil || missing && c.rowOptional:
	case missing:
		receipt.Fail(fmt.Errorf("the record was not updated: %s has no row %s", l.label, id))
	case err != nil:
		receipt.Fail(fmt.Errorf("the record was not updated: %w", err))
	case was == status:
		receipt.Notes = append(receipt.Notes, fmt.Sprintf("row %s of %s keeps its status, %s", id, l.label, status))
	default:
		receipt.Notes = append(receipt.Notes, fmt.Sprintf("row %s of %s has the status %s; it was %s", id, l.label, status, cmp.Or(was, "NULL")))
	}
	return receipt, nil
}

func (e *Engine) jobsOfRow(l *lane, id string) (jobs []*found, err error) {
	key := l.table.KeyOf(id)
	if !l.table.ByName() {
		jobs, err = e.jobsOf(l)
		return slices.DeleteFunc(jobs, func(f *found) bool { return f.subject.Key != key }), err
	}
	runs, snapshot, err := e.runsNamed(id, l.users)
	if _, notFound := errors.AsType[NotFoundError](err); notFound {
		return nil, nil
	}
	for _, v := range runs {
		if e.active(v, snapshot) {
			jobs = append(jobs, &found{Job: e.runJob(v, snapshot), run: v, lane: l, subject: job.Subject{Key: key}})
		}
	}
	return jobs, err
}

// resolveScheduled returns what an id stands for, and those of its jobs that are here.
func (e *Engine) resolveScheduled(l *lane, id string, follower bool) (r job.Resolution, jobs []*found, err error) {
	if jobs, err = e.jobsOf(l); err != nil {
		return job.Resolution{IDs: []string{id}}, nil, err
	}
	if !follower {
		ctx, cancel := context.WithTimeout(context.Background(), schedulerLimit)
		defer cancel()
		r, err = l.scheduler.Resolve(ctx, id, subjectsOf(jobs))
	}
	r.IDs = job.Union([]string{id}, r.IDs)
	return r, slices.DeleteFunc(jobs, func(f *found) bool { return !slices.Contains(r.IDs, f.Owner.ID) }), err
}

// cancelScheduled does both halves: the scheduler's own cancel, then the stop.
func (e *Engine) cancelScheduled(l *lane, id string, follower bool, c cancelling) (job.Receipt, error) {
	name := l.label + ":" + id
	resolution, jobs, err := e.resolveScheduled(l, id, follower)
	receipt := merged(nil, c.dryRun)
	switch unknown := errors.Is(err, job.ErrNoSuchJob); {
	case errors.Is(err, job.ErrAmbiguous):
		return receipt, Usage(err)
	case len(jobs) == 0 && (unknown || follower):
		return receipt, NotFoundError{name, "neither its scheduler nor any process here knows it"}
	case err != nil && !unknown && c.dryRun:
		receipt.Fail(err)
	case unknown || c.dryRun:
	case follower && l.scheduler.Kind() == slurm.Kind:
		e.holdBatchScripts(jobs, &receipt)
	case follower:
		jobs = e.awaitCancel(l, jobs, &receipt)
	default:
		if c.reached(); err != nil {
			receipt.Lower(job.Unverified, fmt.Sprintf("the tasks and nodes of %s are not known: %v", name, err))
		}
		if jobs = append(jobs, e.cancelAtScheduler(l, id, jobs, &receipt)...); len(jobs) == 0 && len(receipt.Errors) > 0 {
			receipt.Lower(job.Unverified, name+" was not cancelled, and none of your processes here is of it")
		}
	}
	if l.scheduler.Kind() == ray.Kind { // the one that has processes which outlive a job
		owned := slices.DeleteFunc(slices.Clone(jobs), func(f *found) bool { return f.lane == nil })
		for i, a := range l.ask(context.Background(), subjectsOf(owned), false) {
			if rule, ok := owned[i].rule.(*attribute.OwnerRule); ok {
				rule.Stays = a.Stays
			}
		}
	}
	receipt.Merge(e.stopFound(jobs, c))
	e.noteEndedByScheduler(jobs, &receipt)
	if e.noteNameless(l, len(jobs) > 0, &receipt); len(jobs) == 0 {
		receipt.Jobs = append(receipt.Jobs, job.Result{ID: name, Outcome: receipt.Outcome})
	}
	// Slurm's name for this node need not be its host name.
	others := slices.DeleteFunc(e.otherNodes(resolution.Nodes), func(node string) bool {
		return slices.ContainsFunc(jobs, func(f *found) bool { return len(f.Members) > 0 && f.Members[0].Env.Get("SLURMD_NODENAME") == node })
	})
	if len(others) > 0 && !c.inFleet {
		outcome := receipt.Outcome
		if len(jobs) == 0 && !c.dryRun {
			outcome = job.Unverified
		}
		receipt.Lower(outcome, fmt.Sprintf("%s also has %d other node(s), such as %s, where nothing was verified; --all-nodes covers them", name, len(others), others[0]))
	}
	return receipt, nil
}

func (e *Engine) cancelAtScheduler(l *lane, id string, jobs []*found, receipt *job.Receipt) (drivers []*found) {
	ctx, cancel := context.WithTimeout(context.Background(), schedulerLimit)
	defer cancel()
	processes, err := l.scheduler.Cancel(ctx, id, subjectsOf(jobs))
	if err != nil {
		receipt.Fail(fmt.Errorf("%s did not cancel the job: %w", l.label, err))
	}
	for _, p := range processes {
		// A driver that started the cluster is the raylet's parent.
		drivers = append(drivers, &found{Job: job.Job{ID: l.label + ":" + id}, rule: attribute.TreeRule{Root: p.ID, Except: ray.Apart(id)}, users: l.users})
	}
	return drivers
}

// awaitCancel returns those of jobs that their scheduler says have ended. A job
// here with the same id may be another schedd's or another cluster's.
func (e *Engine) awaitCancel(l *lane, jobs []*found, receipt *job.Receipt) []*found {
	for deadline, pause := time.Now().Add(followWait), 100*time.Millisecond; ; pause = min(2*pause, 5*time.Second) {
		time.Sleep(pause)
		ended, failures := l.stillEnded(jobs)
		if len(ended) == len(jobs) || len(ended) > 0 && pause > time.Second {
			return ended
		}
		if time.Now().After(deadline) || len(failures) > 0 {
			receipt.Lower(job.Unverified, fmt.Sprintf("%s does not say that the job has ended, so it was left alone here. %v", l.label, errors.Join(failures...)))
			return ended
		}
	}
}

// holdBatchScripts suspends a Slurm job's script instead of stopping it. Once
// that exits or the job is cancelled, Slurm kills every step and adopted ssh
// session, the ones in which quench is at work included.
func (e *Engine) holdBatchScripts(jobs []*found, receipt *job.Receipt) {
	for _, f := range jobs {
		rule, _ := f.rule.(*attribute.OwnerRule)
		i := slices.IndexFunc(f.subject.Processes, func(p *job.Process) bool { return slurm.IsBatchScript(p, e.machine) })
		if i < 0 || rule == nil {
			continue
		}
		script := f.subject.Processes[i]
		if e.protected(script) != "" || script.Tag.Keeper() || e.kernel.Send(script.ID, job.Suspend) != nil {
			continue
		}
		rule.Stays, rule.Why = func(p *job.Process) bool { return p.ID == script.ID }, heldForSlurm
		if len(e.holds(script)) > 0 {
			receipt.Lower(job.Unverified, describe(script)+" is the batch script, and is left to Slurm, so its GPU memory was not verified")
		}
	}
}

const heldForSlurm = "the batch script: suspended, for Slurm's own cancel to end"

// finishSlurm cancels a job whose nodes have been cleared, and waits for Slurm
// to have seen its script end.
func (e *Engine) finishSlurm(l *lane, id string, plan job.Policy, steering job.Steering, r *job.Receipt) {
	failures := len(r.Errors)
	e.cancelAtScheduler(l, id, nil, r)
	for deadline := time.Now().Add(plan.Timeout); len(r.Errors) == failures; time.Sleep(250 * time.Millisecond) {
		var held []job.Subject
		for _, p := range r.Spared {
			if _, id := e.schedulerOf(p.Job); p.Reason == heldForSlurm {
				held = append(held, job.Subject{Key: job.Key{Owner: job.OwnerID{Kind: slurm.Kind, ID: id}}})
			}
		}
		if !slices.ContainsFunc(l.ask(context.Background(), held, false), func(a job.Answer) bool { return a.Verdict != job.Ended || a.Why == "COMPLETING" }) {
			r.Spared = slices.DeleteFunc(r.Spared, func(p job.Spared) bool {
				if p.Reason == heldForSlurm {
					r.Stopped = append(r.Stopped, job.Stopped{Entry: p.Entry, Evidence: []job.Evidence{job.ByMarker}})
				}
				return p.Reason == heldForSlurm
			})
			return
		}
		if steering.Report(job.Progress{Waiting: "Slurm to end the batch script", Until: deadline}); time.Now().After(deadline) {
			break
		}
	}
	r.Lower(job.Unverified, "Slurm has not ended the job; check with: squeue -j "+id)
}

// otherNodes expands the lists that a scheduler gave, without this node.
func (e *Engine) otherNodes(lists []string) (hosts []string) {
	for _, list := range lists {
		more, err := fleet.Expand(list)
		e.warn(err)
		hosts = append(hosts, more...)
	}
	if len(hosts) == 0 {
		return nil
	}
	return e.discovery().Remote(hosts)
}

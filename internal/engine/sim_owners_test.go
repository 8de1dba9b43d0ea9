package engine_test

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/authority"
	"github.com/quench-run/quench/internal/host/sim"
	"github.com/quench-run/quench/internal/job"
)

// The simulation has one table with one row that may end, and one scheduler with one job.
const (
	rowVar, rowID     = "RUN_ID", "7"
	batchVar, batchID = "BATCH_JOB", "42"
	wantedRowID       = "8"
	claimVar          = "CLAIMED_AT"
	answerTime        = 15 * time.Millisecond
)

func launchers() []job.Launcher {
	return []job.Launcher{{Kind: "batch", Daemon: "batchd", Variable: batchVar}}
}

// fakeOwner is the table or the scheduler, as one quench reaches it.
type fakeOwner struct {
	*world
	quench       *sim.Process
	traits       job.Traits
	variable, id string
	status       *job.Verdict
	// machine is set for the scheduler.
	machine job.Machine
}

func (w *world) table(quench *sim.Process) *fakeOwner {
	traits := job.Traits{
		Kind: "row", Label: "runs", Identity: "runs", Prefix: "row:runs/", Configured: true, ReusesIDs: true, Reports: true,
	}
	return &fakeOwner{w, quench, traits, rowVar, rowID, &w.rowStatus, nil}
}

func (w *world) scheduler(quench *sim.Process, machine job.Machine) *fakeOwner {
	traits := authority.Scheduler("batch")
	traits.Launcher = launchers()[0]
	traits.Labels = []string{batchVar + "="}
	traits.Lingers = true
	return &fakeOwner{w, quench, traits, batchVar, batchID, &w.batchStatus, machine}
}

func (o *fakeOwner) Traits() job.Traits     { return o.traits }
func (o *fakeOwner) Interest() job.Interest { return job.Interest{Env: []string{o.variable + "="}} }

func (o *fakeOwner) Recognise(snapshot *job.Snapshot) map[int]job.Recognition {
	found := map[int]job.Recognition{}
	for _, p := range snapshot.Processes {
		if id := p.Env.Get(o.variable); id != "" {
			evidence := job.ByMarker
			claimed := tenureIn(p.Env)
			if !claimed.IsZero() {
				evidence = job.ByClaim
			}
			found[p.PID] = job.Recognition{Key: o.traits.KeyOf(id), Evidence: []job.Evidence{evidence}, Claimed: claimed}
		}
	}
	if o.id == batchID {
		return authority.Each(snapshot, o.machine, func(p *job.Process) (job.Recognition, bool) {
			r, recognised := found[p.PID]
			return r, recognised
		})
	}
	attribute.ReassignKeepers(snapshot, found, func(env job.Environ) job.Key { return o.traits.KeyOf(env.Get(rowVar)) })
	for _, p := range snapshot.Processes {
		if claimed := tenureIn(p.Env); !claimed.IsZero() && p.Env.Get(rowVar) == "" {
			found[p.PID] = job.Idle(claimed)
		}
	}
	return found
}

func (o *fakeOwner) reach() error {
	time.Sleep(answerTime)
	return o.down()
}

func (o *fakeOwner) down() error {
	if now := o.Elapsed(); !o.quench.Alive() || o.ownersFail.From <= now && now < o.ownersFail.To {
		return errors.New("connection refused")
	}
	return nil
}

func (o *fakeOwner) Ask(_ context.Context, subjects []job.Subject) []job.Answer {
	if err := o.reach(); err != nil {
		return authority.AllFail(subjects, err)
	}
	var answer job.Answer
	o.locked(func() {
		answer = job.Answer{Verdict: *o.status, Why: string(*o.status)}
		if o.id == rowID && o.rowFinishes && *o.status == job.Ended {
			answer = job.Answer{Verdict: job.Wanted, Finished: true, Unsuccessful: true, Why: "failed"}
		}
		for _, j := range o.jobs {
			if j.name == o.id && j.ended && time.Now().Before(j.savesUntil) {
				answer.ShutdownBy = j.savesUntil
			}
		}
	})
	o.Log(o.quench.String() + " hears that " + o.id + " is " + answer.Why)
	answers := slices.Repeat([]job.Answer{answer}, len(subjects))
	for i, subject := range subjects {
		if o.traits.IDOf(subject.Key) == wantedRowID {
			answers[i] = job.Answer{Verdict: job.Wanted}
		}
	}
	return answers
}

func (o *fakeOwner) Resolve(context.Context, string, []job.Subject) (job.Resolution, error) {
	return job.Resolution{}, o.reach()
}

// Cancel condemns every attempt there is. If it fails, the user's word covers later ones too.
func (o *fakeOwner) Cancel(context.Context, string, []job.Subject) (job.Cancellation, error) {
	err := o.reach()
	if !o.quench.Alive() {
		return job.Cancellation{}, err
	}
	var dryRun bool
	was := job.RowLive
	o.locked(func() {
		dryRun = o.dryRuns[o.quench]
		switch {
		case err != nil || o.id != rowID || o.rowStatus != job.Ended:
		case o.rowFinishes:
			was = job.RowFinished
		default:
			was = job.RowEnded
		}
		o.rowNamedByForce = o.rowNamedByForce || err != nil && o.id == rowID
		for _, j := range o.jobs {
			j.condemned = j.condemned || j.name == o.id
		}
	})
	if dryRun {
		o.fail("a dry run has cancelled " + o.id)
	}
	if err == nil {
		o.setStatus(o.id, job.Ended)
	}
	if err == nil && o.id == batchID && o.schedulerKills != nil {
		o.Kill(o.schedulerKills)
	}
	return job.Cancellation{Ended: err == nil && !o.rowFinishes, Finished: err == nil && o.rowFinishes, Was: was}, err
}

func (o *fakeOwner) Report(_ context.Context, id, _ string, outcome job.Outcome) error {
	var wanted bool
	o.locked(func() { wanted = *o.status != job.Ended && !o.rowNamedByForce })
	if !o.quench.Alive() {
		return errors.New("killed")
	}
	o.Log(o.quench.String() + " writes back " + string(outcome))
	if wanted {
		o.fail("an outcome was written to a row that is wanted")
	}
	if outcome == job.Gone {
		o.checkGone("the row", o.named(func(j *truth) bool { return j.name == id && j.condemned }))
	}
	return o.reach()
}

// setStatus changes what the owner of the row or of the batch job says.
func (w *world) setStatus(id string, status job.Verdict) {
	w.Log(id + " is now " + string(status))
	w.locked(func() {
		if id == rowID {
			w.rowStatus = status
		} else {
			w.batchStatus = status
		}
		for _, j := range w.jobs {
			if j.name == id && j.ended {
				j.endedUntil = time.Now()
			}
			if j.name == id && !j.ended && status == job.Ended {
				j.savesUntil = time.Now().Add(j.saveTakes)
			}
			if j.name == id {
				j.ended = status == job.Ended
			}
		}
	})
}

// startAttempt starts the row's job, as its dispatcher does.
func (w *world) startAttempt() *truth {
	j := w.newJob(truth{id: "row:runs/" + rowID, name: rowID, uid: alice, hasTeardown: true})
	w.locked(func() {
		j.condemned = w.rowNamedByForce
		j.late = w.rowNamedByForce
	})
	w.tree(w.shells[alice], j, func(p *sim.Process) {
		giveRowID(p)
		leadSession(p)
	})
	return j
}

func giveRowID(p *sim.Process) { p.Env = sim.Environ(p.Env, rowVar+"="+rowID) }

// startBatch starts the scheduler's job, with the environment of whoever submitted it.
func (w *world) startBatch(submitter job.Environ) *truth {
	j := w.newJob(truth{id: "batch:" + batchID, name: batchID, uid: alice, hasTeardown: true})
	w.locked(func() { j.ended = w.batchStatus == job.Ended })
	w.tree(w.Init, j, func(p *sim.Process) {
		p.UID, p.Env = alice, sim.Environ(submitter, batchVar+"="+batchID)
		leadSession(p)
	})
	return j
}

package engine

import (
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/launch"
	"github.com/quench-run/quench/internal/records"
)

// pruneOdds makes one run in this many prune old records, so that the folder
// stays bounded for users who only ever run.
const pruneOdds = 50

// Run supervises a job, and returns the exit code of `quench run`.
func (e *Engine) Run(spec launch.Spec, console launch.Console) (int, error) {
	if rand.IntN(pruneOdds) == 0 {
		go e.prune()
	}
	return launch.Supervise(e.Keeping(console), spec)
}

// Keeping makes this process a run's keeper, and returns what it works with.
func (e *Engine) Keeping(console launch.Console) launch.Env {
	// A keeper's streams are its job's, so it has no pipeline of its own.
	e.pipeline = func() []job.ID { return nil }
	return launch.Env{Services: services{e}, Console: console, Runner: e.runner}
}

// services implements launch.Services.
type services struct{ e *Engine }

func (s services) Place() job.Place                       { return s.e.place }
func (s services) Identify(pid int) (job.ID, bool)        { return s.e.table.Identify(pid) }
func (s services) Save(run job.Run) error                 { return s.e.store.Save(run) }
func (s services) IssueTicket(id job.RunID) error         { return s.e.store.IssueTicket(id) }
func (s services) OpenLog(id job.RunID) (*os.File, error) { return s.e.store.OpenLog(id) }
func (s services) Conclude(c launch.Conclusion) job.Run   { return s.e.conclude(s.e.store, c, true) }

func (s services) IsShell(pid int) bool {
	p := s.e.table.Read(pid)
	return p != nil && p.IsShell()
}

func (s services) AwaitExit(id job.ID) {
	const forever = 100 * 365 * 24 * time.Hour
	s.e.await(id, forever)
}

func (s services) Stop(run job.Run, plan job.Policy, steering job.Steering) job.Receipt {
	t := s.e.runTarget(string(run.ID), run, run.ID.Tag(), plan)
	return s.e.stopRun(run, plan, steering, func() job.Receipt { return s.e.stopAll([]target{t}, steering, false)[0] })
}

// Admit refuses a name whose last run left processes behind, and a group or
// account that is in use: every process that has it would count as a member.
func (s services) Admit(spec launch.Spec) error {
	var want job.Interest
	if spec.Name != "" {
		want = job.Interest{AnyTag: true, Full: true}
	}
	if spec.TrackGID != nil {
		want.GIDs = []int{*spec.TrackGID}
	}
	if spec.As != nil {
		want.UIDs = []int{spec.As.UID}
	}
	if !want.AnyTag && len(want.GIDs)+len(want.UIDs) == 0 {
		return nil
	}
	if len(want.GIDs)+len(want.UIDs) > 0 {
		for _, run := range s.e.loadRuns(records.Query{}) {
			if run.TrackGID != nil && slices.Contains(want.GIDs, *run.TrackGID) || run.AccountUID != nil && slices.Contains(want.UIDs, *run.AccountUID) {
				return fmt.Errorf("%s has that group or account already; end it first: quench cancel %[1]s", run.ID)
			}
		}
	}
	snapshot, err := s.e.table.Scan(want)
	if err != nil {
		return err
	}
	for _, p := range snapshot.Processes {
		if spec.TrackGID != nil && slices.Contains(p.Groups, *spec.TrackGID) {
			return fmt.Errorf("--track-gid %d: %s has that group already, and would be stopped with the job; choose an unused one", *spec.TrackGID, describe(p))
		}
		if spec.As != nil && p.UID == spec.As.UID {
			return fmt.Errorf("--as %s: %s runs as that user already, and would be stopped with the job; use an account kept for one job at a time", spec.As.Name, describe(p))
		}
	}
	if spec.Name == "" {
		return nil
	}
	for _, v := range s.e.sightRuns(nil, snapshot, spec.Name) {
		if j := s.e.runJob(v, snapshot); v.run.UID == s.e.uid && len(j.Members) > 0 {
			return launch.NameTaken(spec.Name)
		}
	}
	return nil
}

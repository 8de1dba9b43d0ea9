package runs

import (
	"context"
	"fmt"
	"slices"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/launch"
	"github.com/quench-run/quench/internal/records"
)

// Admit refuses a name whose last run left processes behind, and a group or
// account that is in use: every process that has it would count as a member.
func (s services) Admit(ctx context.Context, spec launch.Spec) error {
	want := job.Interest{AnyTag: spec.Name != "", Full: spec.Name != ""}
	if spec.TrackGID != nil {
		want.GIDs = []int{*spec.TrackGID}
	}
	if spec.As != nil {
		want.UIDs = []int{spec.As.UID}
	}
	exclusive := len(want.GIDs)+len(want.UIDs) > 0
	if !want.AnyTag && !exclusive {
		return nil
	}
	snapshot, err := s.host.Processes.Scan(ctx, want)
	if err != nil {
		return err
	}
	if exclusive {
		if err := s.checkUnused(spec, snapshot); err != nil {
			return err
		}
	}
	if spec.Name == "" {
		return nil
	}
	for _, v := range s.sight(nil, snapshot, spec.Name) {
		if v.run.UID == s.host.UID && len(s.step(v, snapshot).Members) > 0 {
			return launch.NameTaken(spec.Name)
		}
	}
	return nil
}

func (s services) checkUnused(spec launch.Spec, snapshot *job.Snapshot) error {
	for _, run := range s.load(records.Query{}) {
		hasGroup := spec.TrackGID != nil && run.TrackGID != nil && *run.TrackGID == *spec.TrackGID
		hasAccount := spec.As != nil && run.AccountUID != nil && *run.AccountUID == spec.As.UID
		if hasGroup || hasAccount {
			return fmt.Errorf("%s has that group or account already; end it first: quench cancel %[1]s", run.ID)
		}
	}
	for _, p := range snapshot.Processes {
		if spec.TrackGID != nil && slices.Contains(p.Groups, *spec.TrackGID) {
			return fmt.Errorf("--track-gid %d: %s has that group already, and would be stopped with the job; "+
				"choose an unused one", *spec.TrackGID, p.Describe())
		}
		if spec.As != nil && p.UID == spec.As.UID {
			return fmt.Errorf("--as %s: %s runs as that user already, and would be stopped with the job; "+
				"use an account kept for one job at a time", spec.As.Name, p.Describe())
		}
	}
	return snapshot.Failure()
}

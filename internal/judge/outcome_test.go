package judge

import (
	"slices"
	"testing"

	"github.com/quench-run/quench/internal/job"
)

func member(liveness job.Liveness) []Member {
	return []Member{{Member: job.Member{Process: &job.Process{ID: job.ID{PID: 9}}}, Liveness: liveness}}
}

func TestOutcomeAndCleared(t *testing.T) {
	claim := &job.GPUClaim{Nodes: []string{"/dev/nvidia0"}}
	empty := Facts{LastScan: ScanComplete}
	inner := func(f Facts) []job.Receipt { return []job.Receipt{Receipt("inner@1", f)} }
	for name, c := range map[string]struct {
		Facts
		outcome job.Outcome
		cleared bool
	}{
		"nothing known":      {Facts{}, job.Unverified, false},
		"failed scan":        {Facts{LastScan: ScanFailed, Members: member(job.Dead)}, job.Unverified, false},
		"unsettled scan":     {Facts{LastScan: ScanUnsettled}, job.Unverified, false},
		"nothing found":      {empty, job.Gone, true},
		"dead member":        {Facts{LastScan: ScanComplete, Members: member(job.Dead)}, job.Gone, true},
		"unread member":      {Facts{LastScan: ScanComplete, Members: member(job.Uncertain)}, job.Unverified, false},
		"live member":        {Facts{LastScan: ScanFailed, Members: member(job.Alive)}, job.Survivors, false},
		"plan":               {Facts{Preview: true, LastScan: ScanComplete}, job.Planned, false},
		"blind plan":         {Facts{Preview: true, LastScan: ScanFailed}, job.Unverified, false},
		"memory never read":  {Facts{LastScan: ScanComplete, Claim: claim}, job.Unverified, true},
		"memory held":        {Facts{LastScan: ScanComplete, Claim: claim, GPU: Release{Outcome: job.GPUHeld}}, job.GPUHeld, true},
		"memory back":        {Facts{LastScan: ScanComplete, Claim: claim, GPU: Release{Outcome: job.Gone}}, job.Gone, true},
		"inner run is gone":  {Facts{LastScan: ScanComplete, Parts: inner(empty)}, job.Gone, true},
		"inner run is open":  {Facts{LastScan: ScanComplete, Parts: inner(Facts{})}, job.Unverified, false},
		"newer node's word":  {OfParts(false, []job.Receipt{{Outcome: "evaporated"}}), job.Unverified, true},
		"survivor elsewhere": {Facts{LastScan: ScanComplete, Ranks: []job.Receipt{{Outcome: job.Survivors}}}, job.Survivors, true},
	} {
		r := Receipt("train@1", c.Facts)
		if r.Outcome != c.outcome || r.Jobs[0].Outcome != c.outcome || Cleared(c.Facts) != c.cleared {
			t.Errorf("%s: got %s, %+v, cleared %v", name, r.Outcome, r.Jobs[0], Cleared(c.Facts))
		}
	}
}

func TestWhatEachGapMeans(t *testing.T) {
	const unknownKind = job.GapKind(999)
	harmless := []job.GapKind{job.Remark, job.ReadRefused, job.OverSSH, job.StepFailed, job.Requeued}
	holdsTeardown := []job.GapKind{
		job.ReadFailed, job.ReadStuck, job.OwnWorkSpared, job.NewcomerSpared, job.Requeued, job.Restarted, unknownKind,
		job.ContainerSpared,
	}
	kinds := []job.GapKind{unknownKind}
	for kind := job.ReadFailed; kind <= job.Remark; kind++ {
		kinds = append(kinds, kind)
	}
	for _, kind := range kinds {
		f := Facts{LastScan: ScanComplete}.With(kind.Gap("why"))
		r := Receipt("job", f)
		if (r.Outcome == job.Gone) != slices.Contains(harmless, kind) || Cleared(f) == slices.Contains(holdsTeardown, kind) {
			t.Errorf("kind %d: got %s, cleared %v", kind, r.Outcome, Cleared(f))
		}
		if !slices.Equal(slices.Concat(r.Notes, r.Errors), []string{"why"}) {
			t.Errorf("kind %d is told as %q and %q", kind, r.Notes, r.Errors)
		}
	}
}

func TestARunEndsOnlyOnProof(t *testing.T) {
	here := job.Place{Host: "a", Boot: "1", PIDNamespace: 1}
	at := func(place job.Place) *job.Run { return &job.Run{Place: place} }
	for name, c := range map[string]struct {
		RunFacts
		want job.Verdict
	}{
		"supervised":        {RunFacts{Record: at(here), Supervisor: job.Alive}, job.Wanted},
		"supervisor missed": {RunFacts{Record: at(here)}, job.Unknown},
		"supervisor dead":   {RunFacts{Record: at(here), Supervisor: job.Dead}, job.Ended},
		"no record":         {RunFacts{Supervisor: job.Dead}, job.Unknown},
		"another host":      {RunFacts{Record: at(job.Place{Host: "b", Boot: "2"}), Supervisor: job.Dead}, job.Unknown},
		"another namespace": {RunFacts{Record: at(job.Place{Host: "a", Boot: "1"}), Supervisor: job.Dead}, job.Unknown},
		"closed":            {RunFacts{Record: &job.Run{Closed: true}}, job.Ended},
	} {
		c.Here = here
		if got, why := Run(c.RunFacts); got != c.want {
			t.Errorf("%s: got %s (%s)", name, got, why)
		}
	}
}

func TestAnInnerRunsDoubtOutlastsTheStopThatMetIt(t *testing.T) {
	inner := Receipt("inner@1", Facts{LastScan: ScanComplete}.With(job.HandedOff.Gap("docker")))
	first := Receipt("outer@1", Facts{Parts: []job.Receipt{inner}})
	second := Facts{LastScan: ScanComplete, Parts: ConcludedInside("outer@1", first)}
	if Outcome(second) != job.Unverified || !Cleared(second) {
		t.Errorf("got %+v", Receipt("outer@1", second))
	}
}

func TestARunThatIsSelectedTwiceIsCountedOnce(t *testing.T) {
	freed := Release{Outcome: job.Gone, Freed: new(int64(5))}
	inner := Receipt("inner@1", Facts{LastScan: ScanComplete, Members: member(job.Dead), Claim: &job.GPUClaim{}, GPU: freed})
	outer := Receipt("outer@1", Facts{LastScan: ScanComplete, Parts: []job.Receipt{inner}})
	r := Receipt("", OfParts(false, []job.Receipt{inner, outer}))
	if len(r.Jobs) != 2 || len(r.Stopped) != 1 || *r.GPUFreed != 5 {
		t.Errorf("got %+v", r)
	}
}

func TestAJobsUnknownOutcomeReachesTheReceipt(t *testing.T) {
	sent := job.Receipt{Outcome: job.Gone, Jobs: []job.Result{{ID: "a@1", Outcome: "draining"}}}
	if r := Answered(job.NodeResult{Host: "n1"}, &sent, false); r.Outcome != job.Unverified {
		t.Errorf("got %+v", r)
	}
}

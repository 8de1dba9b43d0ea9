package judge

import (
	"testing"

	"github.com/quench-run/quench/internal/job"
)

func TestMemoryIsKeptByWantedJobsOnlyIfNobodyElseCanHaveIt(t *testing.T) {
	wanted := job.Holder{Job: &job.Job{Verdict: job.Wanted}}
	listed := job.Holder{Job: wanted.Job, Listed: true}
	for name, c := range map[string]struct {
		holders []job.Holder
		want    bool
	}{
		"a wanted job's worker":     {[]job.Holder{listed, wanted}, true},
		"nobody but a trainer":      {[]job.Holder{listed}, false},
		"an orphan too":             {[]job.Holder{wanted, {Job: &job.Job{Verdict: job.Unknown}}}, false},
		"a process without any job": {[]job.Holder{wanted, {}}, false},
	} {
		if got := KeptByWanted(job.Occupancy{Holders: c.holders}); got != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

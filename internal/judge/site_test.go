package judge

import (
	"testing"
	"time"

	"github.com/quench-run/quench/internal/job"
)

func TestLocate(t *testing.T) {
	booted := time.Unix(1000, 0)
	before, since := booted.Add(-time.Hour), booted.Add(time.Hour)
	ours := job.Hardware{ID: "image", Cards: []string{"a", "b"}}
	clone, unknown := job.Hardware{ID: "image", Cards: []string{"c"}}, job.Hardware{}
	for name, c := range map[string]struct {
		host, boot string
		namespace  uint64
		hardware   job.Hardware
		started    time.Time
		lease      job.Liveness
		kept       bool
		want       Site
	}{
		"here":                        {"n", "1", 1, ours, since, job.Alive, false, Here},
		"renamed":                     {"old", "1", 1, ours, since, job.Alive, true, Here},
		"renamed, keepers dead":       {"old", "1", 1, ours, since, job.Dead, false, Here},
		"restored from one snapshot":  {"twin", "1", 1, ours, since, job.Alive, false, Away},
		"container beside this one":   {"n", "1", 2, unknown, since, job.Alive, false, Away},
		"container restarted":         {"n", "1", 2, unknown, since, job.Dead, false, Deserted},
		"container with no lease":     {"n", "1", 2, unknown, since, job.Uncertain, false, Away},
		"container of another name":   {"c", "1", 2, ours, since, job.Dead, false, Away},
		"rebooted":                    {"n", "0", 1, ours, before, job.Dead, false, Deserted},
		"rebooted, earlier release":   {"n", "0", 1, unknown, before, job.Uncertain, false, Deserted},
		"rebooted and renamed":        {"old", "0", 1, job.Hardware{Cards: []string{"b"}}, before, job.Dead, false, Deserted},
		"namesake":                    {"n", "2", 1, ours, before, job.Alive, false, Away},
		"namesake, keepers dead":      {"n", "2", 1, clone, before, job.Dead, false, Away},
		"namesake, earlier release":   {"n", "2", 1, unknown, since, job.Uncertain, false, Away},
		"another host, keepers dead":  {"m", "2", 1, job.Hardware{ID: "image"}, before, job.Dead, false, Away},
		"same cards, since this boot": {"m", "2", 1, ours, since, job.Dead, false, Away},
	} {
		run := job.Run{Place: job.Place{Host: c.host, Boot: c.boot, PIDNamespace: c.namespace}, Hardware: c.hardware, Started: c.started}
		f := SiteFacts{
			Run: run, Here: job.Place{Host: "n", Boot: "1", PIDNamespace: 1}, Hardware: ours, Booted: booted, Lease: c.lease, Kept: c.kept,
		}
		if got := Locate(f); got != c.want {
			t.Errorf("%s: got %d, want %d", name, got, c.want)
		}
	}
}

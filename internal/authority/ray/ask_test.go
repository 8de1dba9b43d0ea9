package ray

import (
	"context"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/skips"
)

// table is a job.Machine.
type table struct {
	processes map[int]*job.Process
	onGPU     bool
}

func (table) Launchers() []job.Launcher {
	return []job.Launcher{{Kind: "slurm", Daemon: "slurmstepd", Variable: "SLURM_JOB_ID"}}
}

func (t table) Read(pid int) *job.Process { return t.processes[pid] }
func (table) Lists(_, _ string) bool      { return false }
func (table) Hidden(int) bool             { return false }
func (table) Started(job.ID) time.Time    { return time.Time{} }
func (t table) UsesGPU(*job.Process) bool { return t.onGPU }

func ask(t *testing.T, machine table, p *job.Process, id, jobs, actors string) job.Answer {
	t.Helper()
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = w.Write([]byte(map[string]string{"/api/jobs/": jobs, "/api/v0/actors": actors, "/api/version": `{"session_name":"session_2026"}`}[r.URL.Path]))
	}))
	defer server.Close()
	subject := job.Subject{Key: job.Key{Owner: job.OwnerID{Kind: Kind, ID: id}, Scope: "77"}, Processes: []*job.Process{p}}
	return New(server.URL, machine).Ask(context.Background(), []job.Subject{subject})[0]
}

func TestOnlyAWholeAnswerEndsAJob(t *testing.T) {
	capture := func(name string) string { return string(skips.Capture(t, "ray/"+name+".json")) }
	jobs, actors := capture("api_jobs_after"), capture("v0_actors_detail")
	orphan := &job.Process{ID: job.ID{PID: os.Getpid()}, Stdout: "/tmp/ray/session_2026/logs/worker-a-01000000-530.out"}
	for name, c := range map[string]struct {
		id, jobs, actors string
		want             job.Verdict
	}{
		"killed driver": {"02000000", jobs, actors, job.Ended},
		"stopped":       {"04000000", jobs, actors, job.Ended},
		"running":       {"01000000", capture("api_jobs_running"), actors, job.Wanted},
		"not listed":    {"09000000", jobs, actors, job.Unknown},
		"refused":       {"01000000", jobs, capture("v0_workers_limit_too_big"), job.Unknown},
		"one page":      {"01000000", jobs, capture("v0_workers_limit1"), job.Unknown},
		"truncated":     {"01000000", jobs, strings.Replace(actors, `"total": 2`, `"total": 3`, 1), job.Unknown},
		"partial":       {"01000000", jobs, strings.Replace(actors, `warning": ""`, `warning": "a node is down"`, 1), job.Unknown},
		"not JSON":      {"01000000", "<html>", actors, job.Unknown},
	} {
		if got := ask(t, table{}, orphan, c.id, c.jobs, c.actors); got.Verdict != c.want || got.Failed != (c.want == job.Unknown) {
			t.Errorf("%s: got %s (%s)", name, got.Verdict, got.Why)
		}
	}
}

func TestAnIdleWorkerStaysUnlessItHoldsGPUMemory(t *testing.T) {
	if _, err := os.Stat("/proc/self/ns/pid"); err != nil {
		t.Skip("needs Linux")
	}
	worker := &job.Process{ID: job.ID{PID: os.Getpid()}, PPID: 77, Args: []string{"ray::IDLE"}}
	for _, onGPU := range []bool{false, true} {
		answer := ask(t, table{onGPU: onGPU}, worker, "01000000", `[{"job_id":"01000000","status":"FAILED"}]`, `{"result":true}`)
		if answer.Verdict != job.Ended || answer.Stays(worker) == onGPU {
			t.Errorf("on a GPU: %v; got %+v", onGPU, answer)
		}
	}
}

func (table) As(_ *job.Process, read func() error) error { return read() }

package pbs

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/skips"
)

const (
	mom  = 2
	sshd = 3
)

// machine is one whose processes' start times are seconds after 10:00 on the day of the captures.
type machine struct{ job.Machine }

func (machine) Read(pid int) *job.Process {
	return &job.Process{Comm: map[int]string{mom: "pbs_mom", sshd: "sshd-session"}[pid]}
}

func (machine) Started(id job.ID) time.Time {
	return time.Date(2026, 12, 25, 10, 0, int(id.Start), 0, time.UTC)
}

// captured returns what the first command of a capture said.
func captured(t *testing.T, name string) status {
	t.Helper()
	text, _, _ := strings.Cut(string(skips.Capture(t, "schedulers/pbs-qstat-"+name+".txt")), "\nexit ")
	_, text, _ = strings.Cut(text, "\n")
	if strings.HasPrefix(text, "Job Id:") {
		return parseStatus(text, "")
	}
	return parseStatus("", text)
}

func subject(id string, processes ...*job.Process) job.Subject {
	return job.Subject{Key: job.Key{Owner: job.OwnerID{Kind: Kind, ID: id}}, Processes: processes}
}

func TestTheAnswersOfARealPBS(t *testing.T) {
	for _, c := range []struct {
		capture, id string
		want        job.Verdict
		nodes       string
	}{
		{"running", "1.node0", job.Wanted, "[node0]"}, {"running", "11.node0", job.Unknown, "[]"},
		{"rerun", "4.node0", job.Wanted, "[node0]"}, {"finished", "6.node0", job.Ended, "[]"},
		{"unknown", "0.node0", job.Ended, "[]"}, {"unknown", "0", job.Unknown, "[]"}, {"server-down", "1.node0", job.Unknown, "[]"},
		{"subjobs", "3[1].node0.test", job.Ended, "[]"}, {"subjobs", "3[2].node0", job.Wanted, "[node0]"},
		{"subjobs", "3[].node0", job.Unknown, "[node0]"},
	} {
		s := captured(t, c.capture)
		r, _ := s.resolve(c.id, nil)
		if got := s.judge(subject(c.id), machine{}); got.Verdict != c.want || fmt.Sprint(r.Nodes) != c.nodes {
			t.Errorf("%s in %s: got %+v on %v", c.id, c.capture, got, r.Nodes)
		}
	}
}

func TestARealJobsVariablesAreRecognised(t *testing.T) {
	env := strings.ReplaceAll(string(skips.Capture(t, "schedulers/pbs-job-env.txt")), "\n", "\x00")
	if r, ok := recognise(&job.Process{Env: job.Environ(env)}); !ok || r.Owner.ID != "0.node0" {
		t.Errorf("got %+v", r)
	}
}

func TestAnArrayHasTheNodesOfItsSubjobs(t *testing.T) {
	const text = "Job Id: 3[].s\n job_state = B\nJob Id: 3[1].s\n job_state = R\n exec_host = a/0*2+b/0*2\nJob Id: 3[2].s\n exec_host = b:15002/1+c/0\n"
	r, err := parseStatus(text, "").resolve("3[]", []job.Subject{subject("3[4].s"), subject("33[1].s")})
	if got := fmt.Sprint(r.IDs, r.Nodes, r.Occupied); err != nil || got != "[3[].s 3[4].s 3[1].s 3[2].s] [a b c] true" {
		t.Errorf("got %s, %v", got, err)
	}
	_, err = status{}.resolve("3[1]", []job.Subject{subject("3[1].node0")})
	if !errors.Is(err, job.ErrAmbiguous) || !strings.HasSuffix(err.Error(), "'pbs:3[1].node0'") {
		t.Errorf("got %v", err)
	}
}

func TestTheCookieTellsARerunFromItsEarlierAttempt(t *testing.T) {
	const began, session = 32*60 + 28, 500
	process := func(cookie string, after, parent, sid int) *job.Process {
		return &job.Process{ID: job.ID{PID: 1000 + after, Start: uint64(began + after)}, PPID: parent, SID: sid, Env: job.Environ(cookieVar + "=" + cookie)}
	}
	for name, c := range map[string]struct {
		processes []*job.Process
		want      string
	}{
		"in the same second":          {[]*job.Process{process("old", 0, 1, 9), process("new", 1, mom, 9)}, "old"},
		"a survivor's later child":    {[]*job.Process{process("old", -1, 1, 9), process("old", 50, 1, 9), process("new", 1, mom, 9)}, "oldold"},
		"only later children":         {[]*job.Process{process("old", 50, 1, 9), process("new", 1, mom, session)}, "old"},
		"the same, on another node":   {[]*job.Process{process("old", 50, 1, 9), process("new", 1, mom, 9)}, ""},
		"no mom in sight":             {[]*job.Process{process("old", -2, 1, 9), process("new", 1, 1, 9)}, "old"},
		"three attempts":              {[]*job.Process{process("a", -9, 1, 9), process("b", -2, mom, 9), process("new", 1, mom, 9)}, "ab"},
		"one cookie":                  {[]*job.Process{process("new", -60, 1, 9)}, ""},
		"a slow clock":                {[]*job.Process{process("new", -60, mom, 9), process("old", 5, 1, 9)}, ""},
		"a slow clock, and ssh":       {[]*job.Process{process("new", -60, sshd, 9), process("old", 5, 1, 9)}, ""},
		"a very slow clock":           {[]*job.Process{process("new", -900, mom, session)}, ""},
		"a mom that missed the rerun": {[]*job.Process{process("old", -60, mom, 9), process("new", 5, sshd, 9)}, ""},
		"long before":                 {[]*job.Process{process("old", -900, 1, 9)}, "old"},
	} {
		s := captured(t, "rerun")
		s.jobs[0]["session_id"] = fmt.Sprint(session)
		answer := s.judge(subject("4.node0", c.processes...), machine{})
		got := ""
		for _, p := range c.processes {
			if answer.Earlier != nil && answer.Earlier(p) {
				got += p.Env.Get(cookieVar)
			}
		}
		if got != c.want || answer.Verdict != job.Wanted {
			t.Errorf("%s: got %q", name, got)
		}
	}
}

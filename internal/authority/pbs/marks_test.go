package pbs

import (
	"context"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"testing"
	"time"

	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
)

func (machine) Launchers() []job.Launcher {
	return []job.Launcher{{Kind: "slurm", Variable: "SLURM_JOB_ID"}}
}

func (machine) As(_ *job.Process, read func() error) error { return read() }

func TestASpoolFileNamesItsJob(t *testing.T) {
	const spool = "/var/spool/pbs/spool/"
	for _, c := range []struct{ stdout, stderr, want string }{
		{spool + "4.node0.OU (deleted)", "/dev/null", "4.node0"},
		{"/dev/null", spool + "3[2].a.test.ER", "3[2].a.test"},
		{spool + "4.node0.OU", spool + "5.node0.ER", ""},
		{spool + "3-2.node0.OU", "", ""},
		{spool + "4.OU", "", ""},
		{"/home/andy/4.node0.OU", "", ""},
	} {
		if got, _ := spooledTo(&job.Process{Stdout: c.stdout, Stderr: c.stderr}); got != c.want {
			t.Errorf("%+v: got %q", c, got)
		}
	}
}

func TestOnlyAUsersUnclaimedOrphanIsAStray(t *testing.T) {
	for name, p := range map[string]*job.Process{
		"stray":           {PPID: 1, UID: 1000},
		"an epilogue":     {PPID: mom, UID: 1000},
		"root's":          {PPID: 1},
		"a login's":       {PPID: 1, UID: 1000, Env: "LOGNAME=andy"},
		"another's job":   {PPID: 1, UID: 1000, Env: "SLURM_JOB_ID=1"},
		"with its own id": {PPID: 1, UID: 1000, Env: "PBS_JOBID=9.s"},
	} {
		if got := isStray(p, machine{}.Read(p.PPID), machine{}); got != (name == "stray") {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

func TestOutputsAreOnlyTheFilesThatPBSOpens(t *testing.T) {
	for _, c := range []struct{ id, keep, final, want string }{
		{"4.s", "n", "h:/j/log", "[]"},
		{"4.s", "oe", "h:/j/log", "[/home/a/j.o4]"},
		{"4.s", "oed", "h:/j/log", "[/j/log /home/a/j.o4]"},
		{"4.s", "ed", "h:/j/log", "[]"},
		{"3[2].s", "n", "h:/j/j.o3.2", "[/j/j.o3.2]"},
	} {
		a := attributes{"id": c.id, "Keep_Files": c.keep, "Output_Path": c.final, "jobdir": "/home/a", "Job_Name": "j"}
		if got := fmt.Sprint(a.outputs("o", "Output_Path")); got != c.want {
			t.Errorf("%+v: got %s", c, got)
		}
	}
	pattern := attributes{"id": "4.s", "Output_Path": "h:/[a]*/j.o4"}.outputs("o", "Output_Path")[0]
	if matches, _ := path.Match(pattern, "/[a]*/j.o4"); !matches {
		t.Errorf("%s does not match its own file", pattern)
	}
}

func TestARealRerunsStint(t *testing.T) {
	a := captured(t, "rerun").jobs[0]
	s, ran := a.stint(1000)
	// The listing still has the end of the earlier attempt.
	if !ran || !s.To.IsZero() || s.From.Format(time.TimeOnly) != "10:32:28" || s.Nodes != "node0" || a.user() != "andy" {
		t.Errorf("got %+v", s)
	}
	relabelled := &job.Process{Env: s.Env}
	if r, ok := recognise(relabelled); !ok || r.Owner.ID != "4.node0" {
		t.Errorf("its labels give %+v", r)
	}
	if got := attemptsOf([]*job.Process{relabelled}, 0, machine{}); len(got) > 0 {
		t.Errorf("its labels make an attempt: %+v", got)
	}
}

// withCommands returns the authority on a machine that has only these scripts. The file that qdel may make is returned.
func withCommands(t *testing.T, scripts map[string]string) (p *PBS, deleted string) {
	dir := t.TempDir()
	deleted = filepath.Join(dir, "deleted")
	scripts["qdel"] = ": >" + job.ShellQuote(deleted)
	for name, script := range scripts {
		if err := os.WriteFile(filepath.Join(dir, name), []byte("#!/bin/sh\n"+script+"\n"), 0o755); err != nil {
			t.Fatal(err)
		}
	}
	t.Setenv("PATH", dir)
	return New(new(child.Runner), machine{}), deleted
}

func TestAFinishedJobIsKnownFromTheHistory(t *testing.T) {
	scripts := map[string]string{
		"id":      `[ "$1" = -un ] && echo andy || echo 1000`,
		"qselect": `case $* in *-H) echo 6.s@other ;; esac`,
		"qstat": `[ "$2" = -x ] || { echo "qstat: 6.s Job has finished" >&2; exit 35; }
			printf '%s\n' "Job Id: 6.s" "job_state = F" "exec_host = a/0+b/0" "euser = andy" \
				"stime = Fri Dec 25 10:00:00 2026" "obittime = Fri Dec 25 11:00:00 2026"`,
	}
	p, _ := withCommands(t, scripts)
	r, err := p.Resolve(context.Background(), "6", nil)
	if got := fmt.Sprint(r.IDs, r.Nodes, r.Occupied); err != nil || got != "[6.s] [a b] false" {
		t.Errorf("got %s, %v", got, err)
	}
	for _, id := range []string{"", "6"} {
		s, err := p.Stints(context.Background(), id, []int{1000})
		if err != nil || len(s) != 1 || s[0].UID != 1000 || s[0].To.Sub(s[0].From) != time.Hour {
			t.Errorf("%q: got %+v, %v", id, s, err)
		}
	}
	scripts["qselect"] = "echo 6.s 7.s"
	p, _ = withCommands(t, scripts)
	if s, err := p.Stints(context.Background(), "", []int{1000}); err == nil {
		t.Errorf("a list without the running job 7 was accepted: %+v", s)
	}
}

func TestGridEnginesCommandsAreNotTakenForPBSs(t *testing.T) {
	p, deleted := withCommands(t, map[string]string{
		"qstat": `echo "SGE 8.1.9"; echo "invalid option argument \"$2\"" >&2; exit 1`,
	})
	if got := p.Ask(context.Background(), []job.Subject{subject("1.node0")})[0]; !got.Failed {
		t.Errorf("got %+v", got)
	}
	_, err := p.Cancel(context.Background(), "1", nil)
	if _, missing := os.Stat(deleted); err == nil || missing == nil {
		t.Errorf("qdel was run: %v", err)
	}
}

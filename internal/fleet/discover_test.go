package fleet

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/skips"
)

func TestTheTablesOfARealPBS(t *testing.T) {
	table := func(name string) []pbsJob {
		first, _, _ := strings.Cut(string(skips.Capture(t, "schedulers/"+name)), "exit 0")
		return parseQstat(first)
	}
	if got, err := pbsHosts(table("pbs-qstat-two-nodes.txt"), "", "node1.test"); strings.Join(got, " ") != "node0 node1" {
		t.Errorf("two nodes: got %v, %v", got, err)
	}
	if got, err := pbsHosts(table("pbs-qstat-subjobs.txt"), "3[2].node0", "login"); strings.Join(got, " ") != "node0" {
		t.Errorf("a subjob: got %v, %v", got, err)
	}
}

func TestAnArrayKeepsItsNodes(t *testing.T) {
	jobs := []pbsJob{{"3[1].srv", []string{"a", "b"}}, {"3[2].srv", []string{"a", "c"}}, {"33[1].srv", []string{"d"}}}
	for id, want := range map[string]string{"3[2].srv.org": "a c", "3[].srv": "a b c", "3.srv": ""} {
		if got, err := pbsHosts(jobs, id, "a"); err != nil || strings.Join(got, " ") != want {
			t.Errorf("%s: got %v, %v", id, got, err)
		}
	}
	if _, err := pbsHosts(jobs, "", "a"); err == nil || !strings.Contains(err.Error(), "PBS_JOBID='3[1].srv'") {
		t.Errorf("got %v", err)
	}
}

func TestTheNodesOfLSFAndGridEngine(t *testing.T) {
	dir := t.TempDir()
	for name, text := range map[string]string{"lsf": "a\na\nb\n", "pe": "a 8 q@a UNDEFINED\nb 8 q@b UNDEFINED\n"} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	t.Chdir(dir)
	t.Setenv("PATH", dir)
	for env, want := range map[string]string{
		"LSB_DJOB_HOSTFILE=lsf;LSB_HOSTS=c":                 "a b",
		"LSB_DJOB_HOSTFILE=away;LSB_MCPU_HOSTS=a 4 b 2048 ": "a b",
		"LSB_HOSTS=a a b":                                   "a b",
		"PE_HOSTFILE=pe":                                    "a b",
		"SGE_JOB_SPOOL_DIR=/s;NHOSTS=1":                     "here",
		"SGE_JOB_SPOOL_DIR=/s;NHOSTS=2":                     "",
		"PE_HOSTFILE=away":                                  "",
		"LSB_JOBID=4":                                       "",
	} {
		t.Run(env, func(t *testing.T) {
			for entry := range strings.SplitSeq(env, ";") {
				name, value, _ := strings.Cut(entry, "=")
				t.Setenv(name, value)
			}
			got, err := Discovery{Runner: new(child.Runner), Host: "here", Warn: func(error) {}}.Nodes("")
			if strings.Join(got, " ") != want || (err != nil) != (want == "") {
				t.Errorf("got %v, %v", got, err)
			}
		})
	}
}

func TestSSHGetsThePortAndTheUser(t *testing.T) {
	for host, want := range map[string]string{"n1": "=1 -- n1 sh", "ssh://me@[::2]:2222": "-p 2222 -- me@::2 sh", "::2": "=1 -- ::2 sh"} {
		if got := strings.Join(new(Call).ssh([]string{host}, ""), " "); !strings.Contains(got, want) {
			t.Errorf("%s: got %s", host, got)
		}
	}
}

func TestABareNameHidesNeitherOfTwoDomains(t *testing.T) {
	hosts, err := parseHostfile("n1\nn1.a.org\nn1.b.org\n")
	if got := (Discovery{Host: "login"}).Remote(hosts); err != nil || len(got) != 3 {
		t.Errorf("got %q, %v", got, err)
	}
}

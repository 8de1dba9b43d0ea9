//go:build linux

package e2e

import (
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/report"
	"github.com/quench-run/quench/internal/sandbox"
)

// cluster starts nodes n1, n2, ... lists them in the file "hosts", and moves
// the box to a head node.
// setup[i], if given, runs on node i+1 before its sshd does.
func (b *box) cluster(nodes int, setup ...string) {
	b.Helper()
	head, err := sandbox.Cluster(b.dir, nodes, setup...)
	b.must(err)
	b.prefix = head
}

// on starts a command on a node, in the folder of that name.
func (b *box) on(node, command string) *box {
	b.run("ssh", node, fmt.Sprintf("cd %s && { %s </dev/null >/dev/null 2>&1 & }", b.in(node).dir, command)).exits(0)
	return b.in(node)
}

func TestKillOnAllNodes(t *testing.T) {
	need(t, "sshd", "ssh")
	asRoot(t, func(b *box) {
		const pattern = `it's "a" $(touch pwned) ` + "`touch pwned` ; !x \\"
		hide := "mount --bind /dev/null " + os.Getenv(binVar) + "/quench"
		b.cluster(4, "", `echo 'printf "Welcome\nquench-node-1 no newline"; echo motd >&2' > /root/.bashrc`, hide)
		var jobs []*box
		for _, node := range []string{"n1", "n2", "n3"} {
			jobs = append(jobs, b.on(node, "actor launch ignores-term "+job.ShellQuote(pattern)))
		}
		bystander := b.on("n4", "actor launch plain")
		b.start("actor", "launch", "plain", pattern)
		for _, each := range append(jobs, b, bystander) {
			each.pid("ready")
		}
		b.write("hosts", "\ufeff# nodes\r\nbox-hsn0\r\nn[1-2] slots=4\r\nn1\r\nroot@n3:8\r\n127.0.1.4\r\n")

		b.with("PBS_NODEFILE="+b.path("hosts")).quench("kill", "--all-nodes", "--dry-run", pattern).exits(0).says("[n2]\n  would kill")
		jobs[1].wantAlive()
		b.quench("kill", "--hostfile", "hosts", "--grace", "300ms", pattern).exits(0).
			says("[box (local)]\n  killed", "[n1]\n  killed", "[n2]\n  killed", "[root@n3]\n  killed", "(KILL)", "[127.0.1.4]\n  no matches\n").omits("Welcome")
		for _, each := range append(jobs, b) {
			each.wantGone()
		}
		bystander.wantAlive()
		equal(b, "what the pattern made, or the copy left", b.sh("find . /root -name pwned -o -name 'quench.*'").out, "")
		b.run("ssh", "n4", "quench kill 'launch plain'; echo done").exits(0).says("done")
		bystander.wantGone()
	})
}

func TestADeadOrHungNodeIsUnverifiedAndHoldsUpNoOther(t *testing.T) {
	need(t, "sshd", "ssh")
	asRoot(t, func(b *box) {
		b.cluster(2, "echo 'sleep 1000' > /root/.bashrc")
		mute, err := net.Listen("tcp", "127.0.2.1:22")
		b.must(err)
		defer mute.Close()
		worker := b.on("n2", "actor launch plain train.py")
		worker.pid("ready")
		b.write("hosts", "n1\n127.0.2.1\n127.0.2.2\nn2\n")

		kill := b.start("quench", "kill", "--hostfile", "hosts", "--connect-timeout", "1h", "train.py")
		b.untilHas(kill.out, "[n2]\n  killed")
		b.untilHas(kill.out, "  [127.0.2.2] FAILED (exit 255): ssh: connect")
		worker.wantGone()
		b.must(syscall.Kill(-kill.pid, syscall.SIGKILL))

		b.write("hosts", "n1\n127.0.2.1\n127.0.2.2\n")
		b.quench("kill", "--hostfile", "hosts", "--connect-timeout", "1s", "x.py").exits(1).says("[n1] FAILED (exit 124)", "  3/4 node(s) failed\n")
		receipt := b.quench("cancel", "--hostfile", "hosts", "--connect-timeout", "1s", "--json", "--env", "X", "--yes").exits(1).receipt(job.Unverified)
		equal(b, "nodes", len(receipt.Nodes), 4)
		b.quench("ls", "--hostfile", "hosts", "--connect-timeout", "1s").exits(1).says("FAILED")
	})
}

func TestEveryNodeIsInItsGraceAtOnceAndFinishesWithoutItsConnection(t *testing.T) {
	need(t, "sshd", "ssh")
	asRoot(t, func(b *box) {
		b.cluster(3)
		var jobs []*box
		for _, node := range []string{"n1", "n2", "n3"} {
			jobs = append(jobs, b.on(node, "actor count got"))
			b.in(node).pid("got.ready")
		}
		b.program("ssh", `echo $$ >> "$HOME/clients"; exec /usr/bin/ssh "$@"`)
		kill := b.start("quench", "kill", "--hostfile", "hosts", "--fanout", "1", "--grace", "10s", "count got")
		for _, each := range jobs {
			each.untilHas("got", "TERM")
		}
		jobs[0].wantAlive()
		b.sh("kill -KILL $(cat clients)").exits(0)
		kill.wait().exits(1)
		b.until("the nodes to finish", func() bool { return !slices.ContainsFunc(jobs, (*box).locked) })
	})
}

func TestTheMarkerReachesRemoteRanks(t *testing.T) {
	need(t, "sshd", "ssh", "mpirun.openmpi", "mpiexec.hydra", "pdsh")
	rank := []string{"sh", "-c", `cd "$0/$(hostname)" && setsid actor launch ignores-term`}
	t.Parallel()
	for name, launcher := range map[string][]string{
		"openmpi": {"mpirun.openmpi", "--allow-run-as-root", "--mca", "oob_tcp_if_include", "lo", "--mca", "plm_rsh_no_tree_spawn", "1", "-x", "LANG", "--host", "n1,n2", "-n", "2"},
		"mpich":   {"mpiexec.hydra", "-localhost", "127.0.0.1", "-hosts", "n1,n2", "-n", "2"},
		// The recipe of docs/nodes.md.
		"pdsh": {"sh", "-c", `pdsh -R ssh -w n1,n2 "QUENCH_RUN=$QUENCH_RUN sh -c '$2' $3"`},
	} {
		t.Run(name, func(t *testing.T) {
			asRoot(t, func(b *box) {
				b.cluster(2)
				for _, how := range []string{"run", "cancel"} {
					b := b.in(how)
					ranks, hosts := []*box{b.in("n1"), b.in("n2")}, []string{"--hostfile", os.Getenv("HOME") + "/hosts"}
					command := slices.Concat([]string{"--"}, launcher, rank, []string{b.dir})
					if how == "run" {
						command = append(hosts, command...)
					}
					run := b.supervise("mpi", command...)
					for _, each := range ranks {
						each.pid("ready")
					}
					listed := decode[report.JobList](b.quench(append([]string{"ls", "--json"}, hosts...)...).exits(0))
					equal(b, "nodes that list the run", len(listed.Jobs), 3)
					if how == "run" {
						b.sh(fmt.Sprint("kill -KILL ", b.show("mpi").PIDs[0])).exits(0)
						run.wait().exits(137)
					} else {
						b.quench(append([]string{"cancel", "mpi"}, hosts...)...).exits(0).says("[n2]", "on 3 nodes").omits("through ssh")
					}
					for _, each := range ranks {
						each.wantGone()
					}
					equal(b, "teardowns", strings.Count(b.read("teardown"), "\n"), 1)
				}
				b.quench("cancel", "--hostfile", "hosts", "nope").exits(3)
				b.quench("cancel", "--hostfile", "hosts", "--pid", "99").exits(2)
			})
		})
	}
}

func TestGPUsOfAllNodes(t *testing.T) {
	need(t, "sshd", "ssh")
	asRoot(t, func(b *box) {
		b.cluster(1)
		// Its title is that of a worker, and its parent is dead.
		pid := b.on("n1", `bash -c "setsid -f bash -c 'exec -a VLLM::Worker actor hold open neuron0'"`).pid("ready")
		list := decode[report.GPUList](b.quench("gpu", "--json", "--hostfile", "hosts").exits(0))
		equal(b, "devices", len(list.GPUs), 2)
		equal(b, "command", list.Commands[0], fmt.Sprintf("ssh n1 'quench cancel --pid %d'", pid))
		b.quench("gpu", "--hostfile", "hosts").exits(0).says(list.Commands[0])
	}, "neuron0")
}

func TestNodesAreDiscoveredInOrder(t *testing.T) {
	asRoot(t, func(b *box) {
		b.must(syscall.Mount("tmpfs", "/var/spool", "tmpfs", 0, ""))
		b.program("ssh", "exit 255")
		b.write("/var/spool/pbs/aux/7.pbs", "spool\n")
		b.program("qstat", `[ -e no-qstat ] || echo '8.pbs me q n 1 2 8 -- 01:00 R 00:05 box/0+qstat/0'`)
		b.program("scontrol", `[ -e no-scontrol ] || echo scontrol`)
		env := []string{"PBS_NODEFILE=" + b.write("a", "nodefile"), "HOSTFILE=" + b.write("b", "hostfile"), "PBS_JOBID=7.pbs", "SLURM_NODELIST=slurm[1]"}
		reaches := func(want string, env []string, args ...string) {
			b.Helper()
			b.with(env...).quench(append([]string{"kill", "--all-nodes", "x.py"}, args...)...).says("["+want+"] FAILED", "1/2 node(s)")
		}
		reaches("flag", env, "--hostfile", b.write("c", "flag"))
		for i, want := range []string{"nodefile", "hostfile", "spool", "qstat"} {
			reaches(want, env[i:])
		}
		b.write("no-qstat", "")
		reaches("slurm1", env[3:])
		reaches("scontrol", nil)
		b.write("no-scontrol", "")
		b.quench("kill", "--all-nodes", "x.py").exits(0).says("only this node", "[box (local)]\n  no matches\n")
		b.with("PBS_JOBID=9.pbs").quench("kill", "--all-nodes", "x.py").exits(1).says("no worker nodes")
	})
}

func TestANodeThatIsThisHostSparesTheCaller(t *testing.T) {
	asUser(t, func(b *box) {
		// Like sshd's, this shell is no descendant of the caller's.
		b.program("ssh", `for script; do :; done; setsid -f sh -c "$script" | cat`)
		b.write("job.sh", `quench kill "$1" --hostfile `+b.write("hosts", "box-ib\n")+`; echo done`)
		b.run("sh", "job.sh", "train.py").exits(0).says("[box-ib]", "done")
	})
}

func TestARequestIsInertInALoginShellThatReadsIt(t *testing.T) {
	asUser(t, func(b *box) {
		b.program("ssh", "exec bash")
		b.quench("kill", "--hostfile", b.write("hosts", "n1\n"), `$(touch ran) \"; touch ran; " `+"`touch ran`").exits(1)
		equal(b, "the pattern ran", b.exists("ran"), false)
	})
}

func TestARemoteCommandInTheUsersSSHConfigurationIsSetAside(t *testing.T) {
	need(t, "sshd", "ssh")
	asRoot(t, func(b *box) {
		b.cluster(1)
		b.program("ssh", `n=$#; for word; do [ "$word" = -- ] && set -- "$@" -o RemoteCommand=tmux; set -- "$@" "$word"; done; shift $n; exec /usr/bin/ssh "$@"`)
		b.quench("kill", "--hostfile", "hosts", "x.py").exits(0).says("[n1]\n  no matches")
	})
}

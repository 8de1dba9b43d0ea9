//go:build linux

package e2e

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/quench-run/quench/internal/job"
)

// rankScript writes a job that starts a holder on n1 through ssh, after these words, and then waits for the file "end".
func (b *box) rankScript(words string) (script string, rank *box) {
	rank = b.in("rank")
	const text = `ssh n1 "cd %s; %s actor hold open neuron0" & until [ -e end ]; do sleep 0.05; done`
	return b.write("job.sh", fmt.Sprintf(text, rank.dir, words)), rank
}

func hostfile() []string { return []string{"--hostfile", os.Getenv("HOME") + "/hosts"} }

// sshThatCanBeAway installs an ssh that reaches no node while the returned file exists.
func (b *box) sshThatCanBeAway() (away string) {
	away = b.path("away")
	b.program("ssh", "[ -e "+away+` ] && exit 255; exec /usr/bin/ssh "$@"`)
	return away
}

// cancelWhileAway starts a run with a marked rank on n1, creates the file away, and expects the cancel to fail.
func (b *box) cancelWhileAway(name, away string) (rank *box) {
	script, rank := b.rankScript("QUENCH_RUN=$QUENCH_RUN")
	b.supervise(name, append(hostfile(), "--", "sh", script)...)
	rank.pid("ready")
	b.must(os.WriteFile(away, nil, 0o600))
	b.quench("cancel", name).exits(1)
	return rank
}

func TestAnUnmarkedRankKeepsEveryCancelUnverifiedUntilItHasGone(t *testing.T) {
	need(t, "sshd", "ssh", "tmux")
	asRoot(t, func(b *box) {
		b.cluster(1)
		for name, words := range map[string]string{"plain": "", "window": "tmux -S socket new -d"} {
			b := b.in(name)
			script, rank := b.rankScript(words)
			run := b.supervise(name, append(hostfile(), "--", "sh", script)...)
			pid := fmt.Sprint(rank.pid("ready"))
			b.write("end", "")
			run.wait().exits(job.ExitFailed).says("pid "+pid, "may be a rank")
			for _, again := range [][]string{{name}, {name + "*", "--yes"}, append(hostfile(), name)} {
				b.quench(append([]string{"cancel"}, again...)...).exits(1).says("pid " + pid)
			}
			b.run("ssh", "n1", "quench cancel "+name).exits(1).says("were not verified")
			rank.wantAlive()
			b.run("ssh", "n1", "quench cancel --pid "+pid).exits(0)
			b.quench("cancel", name).exits(0).omits("may be a rank")
		}
	}, "neuron0")
}

func TestAMarkedWindowsLaterWorkIsARunsOnlyOnANodeThatWasNeverAsked(t *testing.T) {
	need(t, "sshd", "ssh", "tmux")
	asRoot(t, func(b *box) {
		b.cluster(1)
		for name, nodes := range map[string][]string{"asked": hostfile(), "unasked": nil} {
			b := b.in(name)
			b.supervise(name, append(nodes, "--", "sh", "-c", "printf %s $QUENCH_RUN > id")...).wait().exits(0)
			b.run("ssh", "n1", "cd "+b.dir+"; tmux -S socket new -d 'QUENCH_RUN="+b.read("id")+" exec actor launch plain'").exits(0)
			b.pid("ready")
			b.quench(append([]string{"cancel", name}, hostfile()...)...).exits(0)
			if nodes == nil {
				b.wantGone()
			} else {
				b.wantAlive()
			}
		}
	})
}

func TestACancelByPatternLooksForUnmarkedRanksToo(t *testing.T) {
	need(t, "sshd", "ssh")
	asRoot(t, func(b *box) {
		b.cluster(1)
		script, rank := b.rankScript("")
		b.supervise("train", "--", "sh", script)
		rank.pid("ready")
		for _, selection := range []string{"tr*", "--all", "train"} {
			b.quench(append([]string{"cancel", "--yes", selection}, hostfile()...)...).exits(1).says("may be a rank")
		}
		rank.wantAlive()
	}, "neuron0")
}

func TestANodeThatWasAwayWhenARunEndedIsAskedAgain(t *testing.T) {
	need(t, "sshd", "ssh")
	asRoot(t, func(b *box) {
		b.cluster(1)
		away := b.sshThatCanBeAway()
		for name, again := range map[string][]string{
			"named": {"cancel", "named"}, "matched": {"cancel", "--yes", "match*"},
			"replaced": {"run", "--name", "replaced", "--replace", "true"},
		} {
			rank := b.in(name).cancelWhileAway(name, away)
			b.quench("cancel", name).exits(1)
			b.must(os.Remove(away))
			rank.wantAlive()
			b.quench(again...).exits(0)
			rank.wantGone()
			b.quench("cancel", name).exits(0)
		}

		// A node that is lost for good does not bar the name.
		b.write("away", "")
		b.supervise("lost", append(hostfile(), "true")...).wait().exits(job.ExitFailed)
		b.quench("run", "--detach", "--name", "lost", "--replace", "true").exits(0).says("n1", "quench cancel lost@")
	}, "neuron0")
}

func TestTheProxyOfASparedSSHMasterIsSparedWithIt(t *testing.T) {
	need(t, "sshd", "ssh")
	asRoot(t, func(b *box) {
		b.cluster(2)
		ssh := "ssh -J n1 -o ControlMaster=auto -o ControlPersist=10m -o ControlPath=/run/master n2 "
		// The job's own clients hand their pipes to the master too.
		b.supervise("train", "--", "sh", "-c", ssh+"true; "+ssh+"sleep 1002 | sleep 1000 | "+ssh+"'echo > "+b.path("up")+"; exec sleep 1001' | cat")
		b.untilHas("up", "\n")
		other := b.start("sh", "-c", ssh+"'cd "+b.dir+"; echo > began; until [ -e end ]; do sleep 0.05; done'")
		b.untilHas("began", "\n")
		receipt := b.quench("cancel", "--json", "train").exits(0).receipt(job.Gone)
		equal(b, fmt.Sprint("the number of ", receipt.Spared), len(receipt.Spared), 2)
		b.write("end", "")
		other.wait().exits(0)
	})
}

func TestANodeIsAskedAgainIfTheJobsOwnSSHHasCarriedTheRequest(t *testing.T) {
	need(t, "sshd", "ssh")
	asRoot(t, func(b *box) {
		b.cluster(1)
		b.program("ssh", `exec /usr/bin/ssh -o ControlMaster=auto -o ControlPath=/run/master "$@"`)
		// The launcher ends its ssh only once the rank has had its TERM.
		launcher := `trap 'until grep -qs TERM got; do sleep 0.05; done; kill $!; exit' TERM
ssh n1 "cd ` + b.dir + `; QUENCH_RUN=$QUENCH_RUN actor count got" & wait`
		b.supervise("train", append(hostfile(), "--", "sh", b.write("job.sh", launcher))...)
		b.pid("got.ready")
		b.quench("cancel", "--grace", "3s", "train").exits(0).says("n1:")
		equal(b, "TERMs", strings.Count(b.read("got"), "TERM"), 1)
	})
}

// innerRunWithARank starts a node, and returns the command of a run "step" that has a marked rank there but no --hostfile.
func (b *box) innerRunWithARank() (command []string, rank *box) {
	b.cluster(1)
	rank = b.in("rank")
	script := b.write("step.sh", `ssh n1 "cd `+rank.dir+`; QUENCH_RUN=$QUENCH_RUN actor hold open"`)
	return []string{"--", "quench", "run", "-n", "step", "sh", script}, rank
}

func TestTheRanksOfAnInnerRunGoWithTheRunThatHasTheNodes(t *testing.T) {
	need(t, "sshd", "ssh")
	asRoot(t, func(b *box) {
		step, rank := b.innerRunWithARank()
		away := b.sshThatCanBeAway()
		b.supervise("outer", slices.Concat(hostfile(), step)...)
		rank.pid("ready")
		b.write(away, "")
		b.quench("cancel", "outer").exits(1).says("unverified")
		b.must(os.Remove(away))
		b.quench("cancel", "outer").exits(0).says("n1:")
		rank.wantGone()
	})
}

func TestARunThatEndsWithItsInnerRunStopsThatOnesRanks(t *testing.T) {
	need(t, "sshd", "ssh")
	asRoot(t, func(b *box) {
		step, rank := b.innerRunWithARank()
		outer := b.supervise("outer", slices.Concat(hostfile(), step)...)
		rank.pid("ready")
		b.quench("cancel", "step").exits(0)
		outer.wait()
		rank.wantGone()
	})
}

func TestNodesThatAreGivenLaterAreAskedAboutTheInnerRunToo(t *testing.T) {
	need(t, "sshd", "ssh")
	asRoot(t, func(b *box) {
		step, rank := b.innerRunWithARank()
		b.supervise("outer", step...)
		rank.pid("ready")
		b.quench("cancel", "outer").exits(0)
		b.quench(append([]string{"cancel", "outer"}, hostfile()...)...).exits(1).says("step has processes on n1")
		rank.wantAlive()
		b.quench(append([]string{"cancel", "step"}, hostfile()...)...).exits(0)
		rank.wantGone()
	})
}

func TestARankThatTwoCancelsReachGetsOneTerm(t *testing.T) {
	need(t, "sshd", "ssh")
	asRoot(t, func(b *box) {
		b.cluster(1)
		script := `ssh n1 "cd ` + b.dir + `; QUENCH_RUN=$QUENCH_RUN actor count got"`
		b.supervise("train", append(hostfile(), "--", "sh", "-c", script)...)
		b.pid("got.ready")
		b.quench(append([]string{"cancel", "--grace", "3s", "train"}, hostfile()...)...).exits(0)
		equal(b, "TERMs", strings.Count(b.read("got"), "TERM"), 1)
	})
}

func TestARepeatedCancelSparesANamesakeOnAnotherNode(t *testing.T) {
	need(t, "sshd", "ssh")
	asRoot(t, func(b *box) {
		b.cluster(1)
		script, rank := b.rankScript("")
		b.supervise("train", append(hostfile(), "--", "sh", script)...)
		rank.pid("ready")
		other := b.in("other").on("n1", "quench run --name train actor hold open neuron0").pid("ready")
		for range 2 {
			b.quench(append([]string{"cancel", "train"}, hostfile()...)...).exits(1).omits(fmt.Sprintf("pid %d ", other))
		}
		b.in("other").in("n1").wantAlive()
		b.run("ssh", "n1", "quench cancel train").exits(0)
	}, "neuron0")
}

func TestTheRanksOfTwoRunsWithOneNameEachGetTerm(t *testing.T) {
	need(t, "sshd", "ssh")
	asRoot(t, func(b *box) {
		b.cluster(1)
		ids := []string{"train@000000000001", "train@000000000002"}
		for _, id := range ids {
			b.in(id).on("n1", "QUENCH_RUN="+id+" actor count got").pid("got.ready")
		}
		b.quench(slices.Concat([]string{"cancel", "--grace", "1s"}, ids, hostfile())...).exits(0)
		for _, id := range ids {
			equal(b, "TERMs", strings.Count(b.in(id).in("n1").read("got"), "TERM"), 1)
		}
	})
}

func TestASweepOnAllNodesClearsWhatARunHasLeftInDoubt(t *testing.T) {
	need(t, "sshd", "ssh")
	asRoot(t, func(b *box) {
		b.cluster(1)
		away := b.sshThatCanBeAway()
		rank := b.cancelWhileAway("train", away)
		b.quench("ls", "-a").says("nodes in doubt")
		b.must(os.Remove(away))
		b.quench(append([]string{"sweep", "--yes"}, hostfile()...)...).exits(0)
		rank.wantGone()
	}, "neuron0")
}

func TestACancelCallsOffAReplacementAndStillAsksTheOldRunsNodes(t *testing.T) {
	need(t, "sshd", "ssh")
	asRoot(t, func(b *box) {
		b.cluster(1)
		away, slow := b.path("away"), b.path("slow")
		b.program("ssh", "[ -e "+away+" ] && exit 255; rm "+slow+` 2>/dev/null && exec sleep 1000; exec /usr/bin/ssh "$@"`)
		for name, flags := range map[string][]string{"plain": nil, "everywhere": hostfile()} {
			work := b.in(name)
			rank := work.cancelWhileAway(name, away)
			b.must(os.Remove(away))
			b.write("slow", "")
			successor := work.start("quench", "run", "--name", name, "--replace", "touch", "began")
			b.until("the successor's ssh", func() bool { return !b.exists("slow") })
			b.quench(append([]string{"cancel", name}, flags...)...).exits(0)
			rank.wantGone()
			successor.wait()
			equal(b, "the successor has begun", work.exists("began"), false)
		}
	}, "neuron0")
}

func TestARunWhoseHostfileHasAnAliasOfItsNodeGetsOneTerm(t *testing.T) {
	asUser(t, func(b *box) {
		b.program("ssh", `for script; do :; done; setsid -f sh -c "$script" | cat`)
		b.supervise("train", "--hostfile", b.write("hosts", "gpu-a\n"), "--", "actor", "count", "got")
		b.pid("got.ready")
		b.quench("cancel", "--grace", "2s", "train").exits(0)
		equal(b, "TERMs", strings.Count(b.read("got"), "TERM"), 1)
	})
}

func TestARankThatTheSameKillIsStoppingIsNoSuspect(t *testing.T) {
	need(t, "sshd", "ssh")
	asRoot(t, func(b *box) {
		b.cluster(1)
		rank := b.in("rank")
		script := fmt.Sprintf(`ssh n1 "cd %s; exec actor hold deaf neuron0"`, rank.dir)
		b.supervise("train", append(hostfile(), "--", "sh", "-c", script)...)
		rank.pid("ready")
		b.quench(append([]string{"kill", "actor hold", "--grace", "2s"}, hostfile()...)...).exits(0).omits("may be a rank")
		rank.wantGone()
	}, "neuron0")
}

func TestAMonitorOnAnotherNodeIsNoRank(t *testing.T) {
	need(t, "sshd", "ssh")
	asRoot(t, func(b *box) {
		b.cluster(1)
		script := b.write("nvtop", "#!/bin/sh\nexec 3</dev/neuron0\necho $$ >"+b.path("ready")+"\nread -r _ <"+b.path("never")+"\n")
		b.sh("chmod +x nvtop; mkfifo never").exits(0)
		run := b.supervise("train", append(hostfile(), "--", "sh", "-c", "until [ -e end ]; do sleep 0.05; done")...)
		monitor := b.start("ssh", "n1", script)
		b.pid("ready")
		b.write("end", "")
		run.wait().exits(0)
		b.sh("echo >never").exits(0)
		monitor.wait()
	}, "neuron0")
}

func TestACancelOfAllRunsPointsOutOneOnAnotherMachine(t *testing.T) {
	need(t, "sshd", "ssh")
	asRoot(t, func(b *box) {
		b.cluster(1)
		b.run("ssh", "n1", "quench run --detach --name far --teardown true -- sleep 1000").exits(0)
		b.quench("cancel", "--all", "--yes").exits(0).says("far may still run on n1")
		b.run("ssh", "n1", "quench cancel far").exits(0)
		b.quench("cancel", "--all", "--yes").exits(0).omits("far")
	})
}

func TestTheNodesOfARunAreAskedAgainWhenItsLauncherHasGone(t *testing.T) {
	need(t, "sshd", "ssh")
	asRoot(t, func(b *box) {
		b.cluster(1)
		for name, words := range map[string][2][]string{"own": {hostfile(), nil}, "given": {nil, hostfile()}} {
			b := b.in(name)
			late, peer := b.in("late"), b.in("peer")
			// In its grace, the launcher starts a marked rank, and ends an unmarked one.
			script := b.write("job.sh", fmt.Sprintf(`ssh -f n1 "cd %[2]s; exec actor hold open neuron0"
finish() {
	trap '' TERM; sleep 1
	ssh n1 "cd %[1]s; QUENCH_RUN=$QUENCH_RUN setsid -f actor hold open >log 2>&1"
	ssh n1 kill $(cat %[2]s/ready)
	until [ -s %[1]s/ready ]; do sleep 0.05; done; exit
}
trap finish TERM; echo $$ >ready; sleep 1000 & wait`, late.dir, peer.dir))
			b.supervise(name, append(words[0], "--", "sh", script)...)
			peer.pid("ready")
			b.pid("ready")
			b.quench(append([]string{"cancel", "--grace", "20s", name}, words[1]...)...).exits(0).says("actor hold open")
			late.wantGone()
		}
	}, "neuron0")
}

func TestARemoteShellThatWillStartAnotherMarkedCommandIsNamed(t *testing.T) {
	need(t, "sshd", "ssh")
	asRoot(t, func(b *box) {
		b.cluster(1)
		for name, c := range map[string]struct {
			then string
			code int
		}{"ends": {"true", 0}, "goes-on": {"until [ -e end ]; do sleep 0.05; done", 1}} {
			rank := b.in(name)
			script := fmt.Sprintf(`ssh n1 "cd %s; exec >log 2>&1; QUENCH_RUN=$QUENCH_RUN actor hold open; %s"`, rank.dir, c.then)
			b.supervise(name, append(hostfile(), "--", "sh", "-c", script)...)
			rank.pid("ready")
			b.quench("cancel", name).exits(c.code)
			rank.write("end", "")
			b.quench("cancel", name).exits(0)
		}
	})
}

func TestACancelFromARanksNodeLooksThereAgain(t *testing.T) {
	need(t, "sshd", "ssh")
	asRoot(t, func(b *box) {
		b.cluster(2)
		late := b.in("late")
		script := b.write("job.sh", fmt.Sprintf(`finish() {
	trap '' TERM; sleep 1
	ssh n2 "cd %[1]s; exec >log 2>&1; (QUENCH_RUN=$QUENCH_RUN actor hold open; until [ -e end ]; do sleep 0.05; done) &"
	until [ -s %[1]s/ready ]; do sleep 0.05; done; exit
}
trap finish TERM; echo $$ >%[2]s; sleep 1000 & wait`, late.dir, b.path("ready")))
		b.run("ssh", "n1", "quench run --detach --name train -- sh "+script).exits(0)
		b.pid("ready")
		cancel := "quench cancel --grace 20s train " + strings.Join(hostfile(), " ")
		b.run("ssh", "n2", cancel).exits(1).says("actor hold open", "may start more")
		late.write("end", "")
		late.wantGone()
	})
}

func TestARunOnSeveralNodesIsNeverKnownToBeIdle(t *testing.T) {
	need(t, "sshd", "ssh")
	asRoot(t, func(b *box) {
		b.cluster(1)
		rank := b.in("rank")
		b.supervise("train", "--", "sh", "-c", `ssh n1 "cd `+rank.dir+`; QUENCH_RUN=$QUENCH_RUN exec actor hold open"`)
		rank.pid("ready")
		for range 3 {
			b.quench(append([]string{"cancel", "--all", "--idle", "1ms", "--yes"}, hostfile()...)...).says("another machine")
		}
		rank.wantAlive()
		equal(b, "the run", b.show("train").Verdict, job.Wanted)
		b.quench(append([]string{"cancel", "train"}, hostfile()...)...).exits(0)
	})
}

func TestARankThatIsTooYoungForASelectionIsNamedWithItsRun(t *testing.T) {
	need(t, "sshd", "ssh")
	asRoot(t, func(b *box) {
		b.cluster(1)
		rank := b.in("rank")
		b = b.with("QUENCH_STATE_DIR=" + b.in("elsewhere").dir) // With the run's record, n1 would know its age.
		script := `sleep 3; ssh n1 "cd ` + rank.dir + `; QUENCH_RUN=$QUENCH_RUN exec actor hold open"`
		b.supervise("train", "--", "sh", "-c", script)
		rank.pid("ready")
		b.quench(append([]string{"cancel", "--all", "--older-than", "2500ms", "--yes"}, hostfile()...)...).exits(1).says("not selected")
		rank.wantAlive()
		b.quench(append([]string{"cancel", "train"}, hostfile()...)...).exits(0)
		rank.wantGone()
	})
}

func TestAnUnmarkedRankIsAsOldAsItsLogin(t *testing.T) {
	need(t, "sshd", "ssh")
	asRoot(t, func(b *box) {
		b.cluster(1)
		rank := b.in("rank")
		const remote = "exec >log 2>&1; echo $$ >began; until [ -e go ]; do sleep 0.05; done; actor hold open neuron0; true"
		b.supervise("train", "--", "ssh", "n1", "cd "+rank.dir+"; "+remote)
		rank.pid("began")
		b.quench("cancel", "train").exits(0)
		rank.write("go", "")
		rank.pid("ready")
		b.quench(append([]string{"cancel", "train"}, hostfile()...)...).exits(1).says("may be a rank")
	}, "neuron0")
}

func TestARunThatHasLostItsOnlyRankIsNamedOnlyIfItMayRestart(t *testing.T) {
	need(t, "sshd", "ssh")
	asRoot(t, func(b *box) {
		b.cluster(1)
		rank := b.in("rank")
		script := `exec ssh n1 "cd ` + rank.dir + `; QUENCH_RUN=$QUENCH_RUN exec actor hold open neuron0"`
		cancel := append([]string{"cancel", "--gpu", "all", "--yes"}, hostfile()...)

		b.supervise("once", "--teardown", "until [ -e done ]; do sleep 0.1; done", "--", "sh", "-c", script)
		rank.pid("ready")
		b.quench(cancel...).exits(0)
		rank.wantGone()
		b.write("done", "")

		b.must(os.Remove(rank.path("ready")))
		b.supervise("again", "--restart", "1", "--backoff", "1h", "--", "sh", "-c", script)
		rank.pid("ready")
		b.quench(cancel...).exits(1).says("may restart")
		b.quench("cancel", "again").exits(0)
	}, "neuron0")
}

// asNobody begins a shell command that the user nobody runs, with a state folder of their own.
func (b *box) asNobody() string {
	return "env QUENCH_STATE_DIR=" + b.in("nobody").dir + " " + strings.Join(asNobody(), " ")
}

func TestRootsCancelOfAUsersRunOnNodesIsAsThatUsersOwn(t *testing.T) {
	need(t, "sshd", "ssh")
	asRoot(t, func(b *box) {
		b.cluster(1)
		asUser := b.asNobody()
		namesake, rank := b.in("namesake"), b.in("rank")
		b.run("ssh", "n1", "cd "+namesake.dir+"; "+asUser+" quench run -d -n train actor hold open").exits(0)
		namesake.pid("ready")
		b.sh(asUser + " quench run -d -n train actor hold open").exits(0)
		b.pid("ready")
		b.run("ssh", "n1", "cd "+rank.dir+"; "+asUser+" actor hold open neuron0 </dev/null >/dev/null 2>&1 &").exits(0)
		pid := fmt.Sprint(rank.pid("ready"))

		b.quench(append([]string{"cancel", "train", "--user", "nobody"}, hostfile()...)...).exits(1).says("pid "+pid, "may be a rank")
		b.wantGone()
		namesake.wantAlive()
		rank.wantAlive()
		b.run("ssh", "n1", "quench cancel --account nobody --yes").exits(0)
	}, "neuron0")
}

// killKeepersOnHead is killKeepers for a cluster's head node, whose PIDs are not the test's.
func (b *box) killKeepersOnHead(stateDir, name string) {
	b.Helper()
	run := decode[job.Run](b.sh("cat " + stateDir + "/box/" + name + "@*.json"))
	b.sh(fmt.Sprintf("kill -STOP %d %d; kill -KILL %[1]d %[2]d", run.Supervisor.PID, run.Guard.PID)).exits(0)
}

func TestRootLeavesTheNodesOfAUsersAbandonedRunInDoubt(t *testing.T) {
	need(t, "sshd", "ssh")
	asRoot(t, func(b *box) {
		b.cluster(1)
		asUser := b.asNobody()
		b.sh(asUser + " quench run -d -n train --hostfile hosts actor hold open").exits(0)
		b.pid("ready")
		b.killKeepersOnHead("nobody", "train")
		b.quench("cancel", "train", "--user", "nobody").exits(1).says("only its owner", "unverified")
		b.wantGone()
		b.sh(asUser + " quench ls -a").exits(0).says("nodes in doubt")
	})
}

func TestASecondCancelOfAnAbandonedRunWaitsForItsRanks(t *testing.T) {
	need(t, "sshd", "ssh")
	asRoot(t, func(b *box) {
		b.cluster(1)
		rank := b.in("rank")
		saves := rank.write("rank.sh", `trap 'echo >asked; sleep 3; echo saved >>../order; exit' TERM; echo $$ >ready; sleep 1000 & wait`)
		script := `ssh n1 "cd ` + rank.dir + `; QUENCH_RUN=$QUENCH_RUN exec sh ` + saves + ` >/dev/null 2>&1"`
		b.quench("run", "-d", "-n", "train", "--hostfile", "hosts", "--teardown", "echo teardown >>order", "--", "sh", "-c", script).exits(0)
		rank.pid("ready")
		b.killKeepersOnHead("state", "train")
		first := b.start("quench", "cancel", "train")
		rank.untilHas("asked", "\n")
		b.quench("cancel", "train").exits(0)
		equal(b, "the order", b.read("order"), "saved\nteardown\n")
		first.wait().exits(0)
	})
}

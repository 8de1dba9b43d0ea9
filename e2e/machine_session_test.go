//go:build linux && machine

package e2e

import (
	"strings"
	"syscall"

	"github.com/quench-run/quench/internal/job"
)

const inUserScope = "systemd-run --quiet --user --scope -p Delegate=yes "

func sessionCases(bed *testbed) {
	bed.run("logout/plain", func(g *guest) {
		equal(g.box, "the run outlives the logout", g.detachAndLogOut("no", ""), true)
	})
	bed.run("logout/user-scope", func(g *guest) {
		equal(g.box, "the run outlives the user's manager", g.detachAndLogOut("no", inUserScope), false)
	})
	bed.run("logout/kill-user-processes", func(g *guest) {
		equal(g.box, "the run outlives its session", g.detachAndLogOut("yes", ""), false)
	})
	bed.run("logout/as-doctor-advises", doctorsAdviceKeepsADetachedRun)
	bed.run("sudo/setsid", sudoSetsidIsNotGone)
}

func (g *guest) linger() {
	g.run("loginctl", "enable-linger", "alice").exits(0)
	g.Cleanup(func() { g.run("loginctl", "disable-linger", "alice").exits(0) })
}

// awaitLogout waits until systemd has done all that it does when alice's last connection has closed.
func (g *guest) awaitLogout() {
	g.await("the logout to take effect", func() bool {
		state := strings.TrimSpace(g.run("loginctl", "show-user", "--value", "--property=State", "alice").out)
		if state == "active" || state == "online" || state == "opening" {
			return false
		}
		hasSession := strings.Contains(g.run("loginctl", "list-sessions").out, "alice")
		if !hasSession && state != "lingering" && g.property("user@1000", "ActiveState") == "active" {
			return false
		}
		return g.run("systemctl", "list-jobs", "--no-legend").out == ""
	})
}

// detachAndLogOut reports whether a detached run outlives the logout. quench must have warned if it does not,
// and only then. Either way its teardown runs once.
func (g *guest) detachAndLogOut(killUserProcesses, wrapper string) (survived bool) {
	g.configureLogindForNow("KillUserProcesses="+killUserProcesses, "UserStopDelaySec=0")
	g.awaitLogout()
	r := g.ssh(wrapper + "quench run --name train --detach --teardown '" + logTeardown + "' -- gpujob 0 100" +
		" && until grep -q . /proc/driver/nvidia/memory; do sleep 0.1; done").exits(0)
	g.awaitLogout()
	survived = len(g.clients(0)) > 0
	warned := strings.Contains(r.err, "logout")
	r.expect(warned != survived, "a warning just if the logout ends the run")
	if survived {
		g.asAlice().quench("cancel", "train").exits(0)
	}
	g.awaitText("teardown", "train")
	g.await("the run to be over", func() bool { return len(g.asAlice().jobs()) == 0 })
	equal(g.box, "teardowns", strings.Count(g.read("teardown"), "\n"), 1)
	return survived
}

func doctorsAdviceKeepsADetachedRun(g *guest) {
	r := g.ssh("quench doctor")
	if strings.Contains(r.out, "systemd-run") {
		r.says("enable-linger")
	}
	g.linger()
	equal(g.box, "the run outlives the logout", g.detachAndLogOut("yes", inUserScope), true)
}

// sudo clears the marker and resets the tag, and setsid -f leaves the parent. Only the subreaper holds such a process.
func sudoSetsidIsNotGone(g *guest) {
	alice := g.asAlice()
	cancel := func(name string) job.Receipt { return decode[job.Receipt](alice.quench("cancel", "--json", name)) }
	loseSupervisor := func(name string) job.Receipt {
		g.kill(*alice.show(name).Supervisor, syscall.SIGKILL)
		g.await("the guard's receipt", func() bool { return alice.show(name).Receipt != nil })
		return *alice.show(name).Receipt
	}
	loseBoth := func(name string) job.Receipt {
		alice.killKeepers(name)
		return cancel(name)
	}
	for _, c := range []struct {
		name, user string
		end        func(name string) job.Receipt
	}{
		{"cancelled", "root", cancel},
		{"supervisor-lost", "root", loseSupervisor},
		{"supervisor-lost-same-user", "alice", loseSupervisor},
		{"both-lost", "root", loseBoth},
	} {
		script := "sudo -u " + c.user + " setsid -f gpujob 0 300; touch " + c.name + "; exec sleep 1000"
		alice.supervise(c.name, "--timeout", "2s", "--", "sh", "-c", script)
		pid := g.awaitClient(0)
		g.await("sudo to exit", func() bool { return g.exists(c.name) })
		for _, layer := range alice.show(c.name).Layers {
			equal(g.box, "the run has a cgroup", layer == job.LayerCgroup, false)
		}
		receipt := c.end(c.name)
		if len(g.clients(0)) == 0 {
			continue
		}
		if receipt.Outcome == job.Gone {
			g.Errorf("%s: the outcome is gone, while pid %d holds the GPU\n%+v", c.name, pid, receipt)
		}
		g.kill(pid, syscall.SIGKILL)
		g.awaitFree(0)
	}
}

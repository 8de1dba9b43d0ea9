//go:build linux && machine

package e2e

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"

	"github.com/quench-run/quench/internal/job"
)

func recoverCases(bed *testbed) {
	bed.run("recover/stop", theFirstRungStopsALeftover)
	bed.withAndWithoutPersistenced("recover/reset", aResetClearsLeakedMemory)
	bed.run("recover/reload", aReloadNeedsTheOtherGPUsJobGivenUp)
	bed.run("recover/signalled", aSignalledRecoveryFinishesItsRung)
	bed.run("recover/dropped-connection", func(g *guest) {
		g.configureLogindForNow("KillUserProcesses=yes")
		aRecoveryOutlivesItsConnection(g)
	})
	bed.run("recover/dropped-connection-without-kill", aRecoveryOutlivesItsConnection)
	bed.run("recover/logged-fault", aResetAnswersALoggedFault)
	bed.run("recover/reboot", rebootAStuckGPU, func(g *guest) {
		g.wantEnding(endedInOrder)
		g.wantRecoveredBy("systemctl reboot")
	})
	bed.run("recover/sysrq", rebootIntoAHang, func(g *guest) {
		g.wantEnding(endedAfterHang)
		g.wantRecoveredBy("SysRq")
	})
}

func lastRung(r job.Recovery) job.Rung {
	if len(r.Steps) == 0 {
		return ""
	}
	return r.Steps[len(r.Steps)-1].Rung
}

// journal is what root's recoveries have written down.
func (g *guest) journal() string { return g.read("/root/.local/state/quench/guest/recover.jsonl") }

func theFirstRungStopsALeftover(g *guest) {
	alice := g.asAlice()
	alice.supervise("left", "--", "gpujob", "0", "9000")
	g.awaitClient(0)
	alice.killKeepers("left")
	resets := g.count("resets_begun")
	equal(g.box, "the last rung", lastRung(g.recover(job.RecoveryBack, "--yes")), job.RungStop)
	equal(g.box, "resets", g.count("resets_begun"), resets)
	g.wantFree()
}

func aResetClearsLeakedMemory(g *guest) {
	g.control("leak 0 30000")
	g.quench("doctor").exits(1)
	g.recover(job.RecoveryPlanned)
	equal(g.box, "clients after a mere plan", len(g.clients(0)), 1)
	equal(g.box, "the last rung", lastRung(g.recover(job.RecoveryBack, "--yes")), job.RungReset)
	g.wantFree()
	g.wantHealthy()
}

func aReloadNeedsTheOtherGPUsJobGivenUp(g *guest) {
	g.startPersistenced()
	g.control("leak 0 9000")
	g.setFault("reset_fails", true)
	other := g.asAlice().supervise("other", "--", "gpujob", "1", "500")
	g.awaitClient(1)
	g.recover(job.RecoveryFailed, "--yes")
	g.recover(job.RecoveryRefused, "--up-to", "reload", "--yes")
	equal(g.box, "the other GPU's job lives", other.running(), true)

	recovery := g.recover(job.RecoveryBack, "--up-to", "reload", "--yes", "--sacrifice", "other")
	equal(g.box, "the last rung", lastRung(recovery), job.RungReload)
	other.wait().exits(143)
	g.wantFree()
	g.awaitPersistenced()
	g.wantHealthy()
}

// interruptReset starts a recovery, and calls interrupt while its reset is in the driver.
// The reset must still succeed, and the daemon that was stopped for it must come back.
func (g *guest) interruptReset(command []string, interrupt func(*proc)) {
	g.startPersistenced()
	g.control("leak 0 9000")
	g.setFault("reset_waits", true)
	begun := g.count("resets_begun")
	client := g.start(command...)
	g.await("the reset to begin", func() bool { return g.count("resets_begun") > begun })
	equal(g.box, "the daemon during the reset", g.property(persistenced, "ActiveState"), "inactive")
	interrupt(client)
	g.setFault("reset_waits", false)
	g.awaitPersistenced()
	g.wantFree()
	g.await("the rung's result in the journal", func() bool { return strings.Contains(g.journal(), "is back") })
}

func aSignalledRecoveryFinishesItsRung(g *guest) {
	g.interruptReset([]string{"quench", "recover", "--gpu", "0", "--yes"}, func(recovery *proc) {
		status := fmt.Sprintf("/proc/%d/status", recovery.pid)
		for _, signal := range []syscall.Signal{syscall.SIGHUP, syscall.SIGTERM, syscall.SIGTERM, syscall.SIGHUP} {
			recovery.signal(signal)
			// Two signals of a kind that are pending together count as one.
			g.await("the signal to be taken", func() bool {
				return !recovery.running() || strings.Contains(g.read(status), "ShdPnd:\t0000000000000000")
			})
		}
	})
}

func aRecoveryOutlivesItsConnection(g *guest) {
	command := g.sshArgs("echo $XDG_SESSION_ID >session; sudo quench recover --gpu 0 --yes", "-tt")
	g.interruptReset(command, func(client *proc) {
		scope := "session-" + strings.TrimSpace(g.read("session")) + ".scope"
		client.signal(syscall.SIGKILL)
		g.await("the session to be closed", func() bool { return g.property(scope, "SubState") != "running" })
		if g.exists(logindSettings) {
			g.await("systemd's signals", func() bool { return g.property(scope, "ActiveState") != "active" })
		}
	})
}

func aResetAnswersALoggedFault(g *guest) {
	// The kernel also logs the stuck process as a hung task, and that line stays too.
	g.must(os.WriteFile("/proc/sys/kernel/hung_task_timeout_secs", []byte("1"), 0))
	g.stick("release=reset")
	g.await("a hung task", func() bool { return strings.Contains(g.run("dmesg").out, "blocked for more than") })
	g.must(os.WriteFile("/proc/sys/kernel/hung_task_timeout_secs", []byte("0"), 0))
	for round := range 2 {
		g.Log("round", round)
		g.control("xid 0 119 1")
		g.quench("doctor").exits(1)
		resets := g.count("resets_begun")
		g.recover(job.RecoveryBack, "--yes")
		equal(g.box, "resets", g.count("resets_begun"), resets+1)
		g.wantHealthy()
		g.recover(job.RecoveryBack, "--yes")
		equal(g.box, "resets after a second recovery", g.count("resets_begun"), resets+1)
	}
	g.Log("a user who may read the kernel log comes to the same verdict")
	g.must(os.WriteFile("/proc/sys/kernel/dmesg_restrict", []byte("0"), 0))
	g.asAlice().wantHealthy()
}

// rebootOverSSH checks only that the recovery did not give up. The reboot may end the connection or the test first.
func (g *guest) rebootOverSSH(flags string) {
	r := g.run(g.sshArgs("sudo quench recover --json --gpu 0 --grace 1s --timeout 2s --yes "+flags, "-tt")...)
	gaveUp := func(outcome job.RecoveryOutcome) bool { return strings.Contains(r.out, `"outcome":"`+string(outcome)) }
	outcomes := []job.RecoveryOutcome{job.RecoveryRefused, job.RecoveryFailed, job.RecoveryBack}
	r.expect(!slices.ContainsFunc(outcomes, gaveUp) && r.code != 2, "a reboot")
}

func rebootAStuckGPU(g *guest) {
	g.shortenShutdown()
	g.stick("release=forever")
	g.rebootOverSSH("--up-to reboot")
}

func rebootIntoAHang(g *guest) {
	g.configureLogind("KillUserProcesses=yes")
	g.shortenShutdown()
	g.stick("release=forever")
	g.setFault("shutdown_hangs", true)
	// The delay outlasts the whole shutdown, so the fallback has to survive systemd's last kills.
	g.rebootOverSSH("--up-to sysrq --sysrq-after 45s")
}

func (g *guest) wantRecoveredBy(step string) {
	if !strings.Contains(g.journal(), step) {
		g.Fatalf("the journal does not have %q\n%s", step, g.journal())
	}
	g.wantFree()
	g.wantHealthy()
}

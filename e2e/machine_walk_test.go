//go:build linux && machine

package e2e

import (
	"regexp"
	"slices"
	"strings"
)

// These cases play a user who has only ssh, knows only `quench doctor`, and types what quench suggests.

func walkCases(bed *testbed) {
	bed.run("walk/to-a-reset", func(g *guest) {
		g.wedge("reset")
		g.followAdvice()
		g.wantWorkingGPU()
	})
	bed.run("walk/to-a-reboot", func(g *guest) {
		g.shortenShutdown()
		g.wedge("forever")
		g.followAdvice()
	}, (*guest).wantWorkingGPU)
}

// wedge has alice press Ctrl-C on a program that has a thread in the driver, and then try nvidia-smi.
func (g *guest) wedge(until string) {
	g.startPersistenced()
	shell := g.terminal(g.sshArgs("exec bash --norc", "-tt")...)
	shell.press("gpujob 0 9000 thread ioctl=" + until + "\n")
	pid := g.awaitClient(0)
	g.awaitInDriver(pid)
	shell.press(ctrlC)
	g.await("the program to turn defunct", func() bool { return state(pid) == "Z" })

	g.setFault("query_hangs", true)
	g.start(g.sshArgs("echo $$ >query; exec nvidia-smi")...)
	g.awaitInDriver(g.pid("query"))
}

// followAdvice types the suggested commands until one says that the GPU is back, or that the machine reboots.
func (g *guest) followAdvice() {
	const mostCommands = 12
	outcome := regexp.MustCompile(`(?m)^(back|rebooting)\b`)
	colours := regexp.MustCompile("\x1b\\[[0-9;]*m")
	holders := regexp.MustCompile(`held by pid \d+ \((.*?)\)`)
	var typed []string
	todo := []string{"quench doctor"}
	for len(todo) > 0 && len(typed) < mostCommands {
		command := todo[0]
		todo = todo[1:]
		if slices.Contains(typed, command) {
			continue
		}
		typed = append(typed, command)
		r := g.run(g.sshArgs("unset QUENCH_DRIVER_TIMEOUT; "+command, "-tt")...)
		r.out = colours.ReplaceAllString(r.out, "")
		g.Logf("$ %s\n%s%s", command, r.out, r.err)
		for _, holder := range holders.FindAllStringSubmatch(r.out, -1) {
			r.expect(strings.HasPrefix(holder[1], "gpujob"), "the defunct process by its name")
		}
		const connectionClosed = 255
		if outcome.MatchString(r.out) || r.code == connectionClosed {
			return
		}
		// The latest advice is followed first, as a user would.
		todo = append(suggestions(command, r.out), todo...)
	}
	g.Fatalf("the advice led nowhere: %q", typed)
}

// suggestions returns the commands that the output of a command suggests, the recoveries first.
// It takes whole commands, and flags to add to a recovery. One with a placeholder, such as N, cannot be typed.
func suggestions(command, output string) []string {
	word := `(--(gpu|pid|settle|up-to) [a-z0-9,]+|--(yes|now)|[0-9]+)`
	whole := regexp.MustCompile(`(sudo )?quench (doctor|why|gpu|ls|recover|cancel|sweep|free)( ` + word + `)*`)
	var recoveries, others []string
	if strings.Contains(command, "quench recover") {
		prose := whole.ReplaceAllString(output, "")
		upTo := regexp.MustCompile(` --up-to [a-z]+`)
		if further := upTo.FindString(prose); further != "" {
			recoveries = append(recoveries, upTo.ReplaceAllString(command, "")+further)
		}
		if strings.Contains(prose, "--yes") && !strings.Contains(command, "--yes") {
			recoveries = append(recoveries, command+" --yes")
		}
	}
	for _, found := range whole.FindAllString(output, -1) {
		if strings.Contains(found, "recover --gpu") {
			recoveries = append(recoveries, found)
		} else if !strings.Contains(found, "recover") {
			others = append(others, found)
		}
	}
	return append(recoveries, others...)
}

func (g *guest) wantWorkingGPU() {
	g.wantFree()
	checks := "nvidia-smi && quench doctor && sudo quench doctor"
	g.ssh(checks + " && quench run --name next --detach -- gpujob 0 9000").exits(0)
	g.awaitClient(0)
	g.ssh("quench cancel next").exits(0)
	g.wantFree()
}

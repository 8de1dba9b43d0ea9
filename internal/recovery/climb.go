package recovery

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
)

// commandLimit bounds each command. One that is stuck in the driver is abandoned.
const commandLimit = 2 * time.Minute

// Request is how far a recovery may go.
type Request struct {
	UpTo job.Rung
	// Act is false for a plan.
	Act bool
	// SysRqAfter is how long an orderly reboot may take before it is forced.
	SysRqAfter time.Duration
	// Settle is how long the GPU gets to come back after a rung's commands have worked.
	Settle time.Duration
	// Interrupted is closed when no further rung is to be begun.
	Interrupted <-chan struct{}
}

// Machine is what a recovery works on.
type Machine struct {
	Runner *child.Runner
	Root   bool
	Look   func() (State, error)
	// Stop stops these jobs of the last look.
	Stop func(ids []string) job.Receipt
	// Journal puts a line on the disk before it returns.
	Journal func(line string) error
	// Cured hears that a rung has been carried out, and that the GPU is back.
	Cured func(job.Rung)
	// Progress hears of each step as it is taken.
	Progress func(line string)
}

type climb struct {
	Request
	Machine
	job.Recovery
	state State
	// treated means that a rung has been carried out, so a fault in the kernel log no longer counts.
	treated bool
}

// Recover climbs until the GPU is back, a rung is refused, or there is none left.
func Recover(request Request, m Machine) (job.Recovery, error) {
	c := &climb{
		Request:  request,
		Machine:  m,
		Recovery: job.Recovery{Outcome: job.RecoveryPlanned, Steps: []job.Step{}, Advice: []string{}},
	}
	if err := c.look(); err != nil {
		return c.Recovery, err
	}
	c.Advice = append(c.Advice, c.state.Advice...)
	for _, rung := range job.Rungs()[:height(request.UpTo)+1] {
		if c.Problem == "" || c.Outcome != job.RecoveryPlanned {
			break
		}
		step, commands := plan(rung, c.state)
		if rung == job.RungSysRq {
			step.Commands = []string{fmt.Sprintf("armed before the reboot: after %v, SysRq s, u, b", c.SysRqAfter)}
		}
		if rung == job.RungReset && len(commands) == 0 {
			c.Advice = append(c.Advice,
				"there is no reset: the driver cannot identify this device, or its vendor has no tool for that")
		}
		if c.Act {
			c.take(&step, commands)
		}
		c.Steps = append(c.Steps, step)
	}
	switch {
	case c.Problem == "":
		c.Outcome = job.RecoveryBack
		return c.Recovery, nil
	case c.Act && c.Outcome == job.RecoveryPlanned:
		c.Outcome = job.RecoveryFailed
		c.Advice = append(c.Advice, c.further()...)
	case !c.Act:
		c.Advice = append(c.Advice, "nothing was done; add --yes to carry this out: "+c.command(c.UpTo))
	}
	c.Advice = append(c.Advice, pciAdvice(c.state.Device)...)
	return c.Recovery, nil
}

// further says how to go on. It skips the plain reboot, which a wedged driver can hang beyond the reach of ssh.
func (c *climb) further() []string {
	switch c.UpTo {
	case job.RungSysRq:
		return nil
	case job.RungReload, job.RungReboot:
		return []string{"to climb further, to a reboot that is forced if it hangs: " + c.command(job.RungSysRq)}
	case job.RungStop, job.RungReset:
	}
	return []string{"to climb further: " + c.command(job.Rungs()[height(c.UpTo)+1])}
}

// command is this recovery as a user would type it, up to some rung.
func (c *climb) command(upTo job.Rung) string {
	command := fmt.Sprintf("sudo quench recover --gpu %d --up-to %s", c.GPU, upTo)
	for _, o := range c.state.Occupants {
		if o.Sacrificed {
			command += " --sacrifice " + job.ShellQuote(o.ID)
		}
	}
	return command + " --yes"
}

func (c *climb) look() (err error) {
	c.state, err = c.Look()
	if err != nil {
		c.Problem = err.Error()
		return err
	}
	c.GPU = c.state.Device.Index
	c.Problem = c.state.Problem
	if !c.treated {
		c.Problem = cmp.Or(c.Problem, c.state.Fault)
	}
	return nil
}

// settle looks at what a rung has done. The processes that it has freed take a moment to finish their exits.
func (c *climb) settle(worked bool) error {
	const pause = 250 * time.Millisecond
	for deadline := time.Now().Add(c.Settle); ; time.Sleep(pause) {
		if err := c.look(); err != nil || c.Problem == "" || !worked || time.Now().After(deadline) {
			return err
		}
	}
}

// announce writes a step down before it is taken, as the machine may not come back from it.
func (c *climb) announce(line string) error {
	c.Progress(line)
	return c.Journal(fmt.Sprintf("GPU %d: %s", c.GPU, line))
}

// refusal says why a rung may not be taken, or returns "".
func (c *climb) refusal(step job.Step) string {
	select {
	case <-c.Interrupted:
		return "quench was interrupted"
	default:
	}
	switch {
	case len(step.BlockedBy) > 0:
		c.Advice = append(c.Advice, "wait for those jobs, or ask their owners; to give one up: --sacrifice JOB")
		return "it would hit " + strings.Join(step.BlockedBy, ", ")
	case step.Rung != job.RungStop && !c.Root:
		return "it needs root"
	}
	return ""
}

func (c *climb) take(step *job.Step, commands [][]string) {
	refuse := func(why string) {
		c.Outcome = job.RecoveryRefused
		step.Result = "refused: " + why
	}
	if why := c.refusal(*step); why != "" {
		refuse(why)
		return
	}
	var results []string
	if len(step.Stops) > 0 {
		// A failure to write the journal is ignored, because a bad disk must never block a stop.
		_ = c.announce("stopping " + strings.Join(step.Stops, ", "))
		results = append(results, string(c.Stop(step.Stops).Outcome))
		// The stop took time, in which another job may have started.
		if err := c.look(); err != nil {
			refuse(err.Error())
			return
		}
		again, _ := plan(step.Rung, c.state)
		step.BlockedBy = again.BlockedBy
		if c.Problem != "" {
			if why := c.refusal(*step); why != "" {
				refuse(why)
				return
			}
		}
	}
	if len(commands) > 0 && c.Problem != "" {
		if err := c.announce("rung " + string(step.Rung)); err != nil {
			refuse("the step cannot be written to disk first: " + err.Error())
			return
		}
		failure := c.carryOut(step.Rung, commands)
		worked := failure == nil
		c.treated = c.treated || worked
		if !worked {
			results = append(results, strings.Join(strings.Fields(failure.Error()), " "))
		}
		if c.Outcome == job.RecoveryRebooting {
			step.Result = strings.Join(append(results, "rebooting"), "; ")
			return
		}
		if err := c.settle(worked); err != nil {
			refuse(err.Error())
			return
		}
		if c.treated && c.Problem == "" {
			c.Cured(step.Rung)
		}
	} else if len(step.Stops) == 0 {
		results = append(results, "nothing to do")
	}
	step.Result = strings.Join(append(results, cmp.Or(c.Problem, "the GPU is back")), "; ")
	// A failure is ignored here: the steps must be on disk, but their results need not be.
	_ = c.Journal(fmt.Sprintf("GPU %d: %s: %s", c.GPU, step.Rung, step.Result))
}

func (c *climb) run(args ...string) error {
	// A failure to write the journal is ignored. The rung itself is already on disk,
	// and whatever it has stopped must be started again.
	_ = c.announce(strings.Join(args, " "))
	_, err := c.Runner.Output(context.Background(), child.Command{Args: args, Timeout: commandLimit})
	return err
}

func (c *climb) carryOut(rung job.Rung, commands [][]string) (err error) {
	if rung == job.RungReboot {
		return c.reboot(commands[0])
	}
	for _, unit := range daemons(c.state.Device.Vendor, rung) {
		isActive := child.Command{Args: []string{"systemctl", "is-active", "--quiet", unit}, Timeout: commandLimit}
		_, inactive := c.Runner.Output(context.Background(), isActive)
		if inactive == nil {
			defer func() { err = errors.Join(err, c.run("systemctl", "start", unit)) }()
			err = errors.Join(err, c.run("systemctl", "stop", unit))
		}
	}
	unloading := true
	for _, command := range commands {
		// Once a module fails to unload, the rest are left in place. All of them are still loaded again.
		unloads := slices.Contains(command, "-r") && command[0] == "modprobe"
		if unloads && !unloading {
			continue
		}
		commandErr := c.run(command...)
		err = errors.Join(err, commandErr)
		if commandErr != nil {
			unloading = false
		}
	}
	return err
}

func (c *climb) reboot(command []string) error {
	// The fallback is armed first, because nothing new can be started once the shutdown has begun.
	if c.UpTo == job.RungSysRq {
		_ = c.announce(fmt.Sprintf("arming SysRq, to fire in %v", c.SysRqAfter))
		if err := arm(c.Runner, c.SysRqAfter); err != nil {
			c.Outcome = job.RecoveryFailed
			return fmt.Errorf("not rebooting, since the fallback could not be armed: %w", err)
		}
		c.Outcome = job.RecoveryRebooting
	}
	err := c.run(command...)
	if err == nil {
		c.Outcome = job.RecoveryRebooting
	}
	return err
}

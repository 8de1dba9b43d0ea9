package condor

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/authority"
	"github.com/quench-run/quench/internal/job"
)

// Ask implements job.Authority. It asks each schedd once.
func (c *Condor) Ask(ctx context.Context, subjects []job.Subject) []job.Answer {
	scheddOf := func(subject job.Subject) string { return c.slotOf(subject).schedd() }
	return authority.Apart(subjects, scheddOf, func(some []job.Subject) []job.Answer {
		return c.ask(ctx, scheddOf(some[0]), some)
	})
}

func (c *Condor) ask(ctx context.Context, schedd string, subjects []job.Subject) (answers []job.Answer) {
	named := slices.DeleteFunc(slices.Clone(subjects), func(s job.Subject) bool { return c.slotOf(s).id == "" })
	queue := sync.OnceValues(func() ([]ad, error) { return c.queue(ctx, schedd, authority.IDs(named)) })
	recent := sync.OnceValues(func() ([]ad, error) { return c.recentJobs(ctx) })
	for _, subject := range subjects {
		if e := c.observe(subject); e.id == "" {
			answers = append(answers, e.judgeNameless(recent))
		} else if ads, err := queue(); err != nil {
			answers = append(answers, job.Failure(err))
		} else {
			answers = append(answers, e.judge(ads, c.vacateTime))
		}
	}
	return answers
}

// observe reads how a job stands on this machine.
func (c *Condor) observe(subject job.Subject) execution {
	e := execution{slot: c.slotOf(subject), root: os.Geteuid() == 0, adrift: true}
	e.host, _ = os.Hostname() // Without it no job is identified.
	if e.starter != 0 {
		e.starterLives = c.machine.Hidden(e.starter)
	} else { // What is known by its output alone would have been put with its starter's processes, were there any.
		e.starterLives = e.globalID == "" || !strings.HasPrefix(subject.Scope, historyScope(e.globalID))
	}
	starter := c.machine.Read(e.starter)
	// A process with the starter's PID that is younger than the whole job is a stranger.
	startedAfter := func(member *job.Process) bool { return starter.Start <= member.Start }
	if starter != nil && slices.ContainsFunc(subject.Processes, startedAfter) {
		e.starterLives = true
		e.starterBegan = c.machine.Started(starter.ID)
		e.slotName, _ = job.FlagValue(starter.Args, "-a")
		e.attended = c.runs(starter.PPID, startdDaemon, scheddDaemon)
	}
	if !e.attended && e.scratch != "" {
		lacksIt := func(p *job.Process) bool { return c.lacks(p, e.scratch) }
		e.scratchGone = slices.ContainsFunc(subject.Processes, lacksIt)
	}
	members := job.NewSnapshot(slices.Clone(subject.Processes))
	for _, p := range subject.Processes {
		if e.slotName == "" {
			e.slotName = p.Env.Get(slotVar)
		}
		e.inAnothersJob = e.inAnothersJob || authority.InAnothersJob(p, Kind, c.machine)
		if members.Parent(p) == nil {
			c.observeTop(&e, p)
		}
	}
	return e
}

// observeTop reads what a process says of its job, if its parent is not the job's.
func (c *Condor) observeTop(e *execution, p *job.Process) {
	e.adrift = e.adrift && attribute.Reparented(p, c.machine.Read(p.PPID))
	markers := ancestry(p)
	if c.runs(p.PPID, starterDaemon, scheddDaemon) {
		markers = map[int]int{p.PPID: p.PID}
	}
	for parent, child := range markers {
		if _, isDaemon := markers[child]; isDaemon {
			continue
		}
		first := c.machine.Read(child)
		if first != nil && first.PPID == parent && first.Start <= p.Start || c.machine.Hidden(child) {
			e.firstLives = true
			e.dag = e.dag || first != nil && first.Comm == "condor_dagman"
		}
	}
}

// runs reports whether a process is one of these programs.
func (c *Condor) runs(pid int, names ...string) bool {
	p := c.machine.Read(pid)
	return p != nil && slices.Contains(names, p.Comm)
}

// lacks reports whether a folder is gone, as p sees it. The root of a process that has exited, or is not ours,
// says nothing.
func (c *Condor) lacks(p *job.Process, folder string) bool {
	err := c.machine.As(p, func() error {
		_, err := os.Stat(inRoot(p, folder))
		if _, rootErr := os.Stat(inRoot(p, "/")); rootErr != nil {
			return os.ErrPermission
		}
		return err
	})
	return errors.Is(err, fs.ErrNotExist)
}

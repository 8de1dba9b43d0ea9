// Package pbs recognises the jobs of OpenPBS, PBS Professional and Torque, and
// asks qstat about them.
package pbs

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/quench-run/quench/internal/authority"
	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
)

// Kind is how PBS's jobs are written: pbs:45.server.
const Kind job.Kind = "pbs"

const (
	idVar      = "PBS_JOBID"
	nodeDaemon = "pbs_mom"
)

// PBS implements job.Authority and job.Historian.
type PBS struct {
	runner  *child.Runner
	machine job.Machine
	// installed reports whether this machine has PBS's commands or settings.
	installed func() bool
}

// New returns the authority.
func New(runner *child.Runner, machine job.Machine) *PBS {
	installed := func() bool {
		if _, err := os.Stat("/etc/pbs.conf"); err == nil {
			return true
		}
		_, err := runner.LookPath("pbsnodes")
		return err == nil
	}
	return &PBS{runner: runner, machine: machine, installed: sync.OnceValue(installed)}
}

// Traits implements job.Authority.
func (*PBS) Traits() job.Traits {
	traits := authority.Scheduler(Kind)
	traits.Launcher = job.Launcher{Kind: Kind, Daemon: nodeDaemon, Variable: idVar}
	traits.Labels = []string{idVar + "=", cookieVar + "="}
	traits.NodeDaemons = []string{nodeDaemon}
	return traits
}

// Interest implements job.Authority.
func (p *PBS) Interest() job.Interest {
	return job.Interest{
		Env: []string{cookieVar + "="}, CgroupText: []string{"/jobid/", "/torque/"},
		Anonymous: p.installed(), // Elsewhere, reading every process's output would be wasted.
	}
}

// Recognise implements job.Authority.
func (p *PBS) Recognise(snapshot *job.Snapshot) map[int]job.Recognition {
	return authority.Each(snapshot, p.machine, func(process *job.Process) (job.Recognition, bool) {
		if found, ok := recognise(process); ok {
			return found, true
		}
		return p.bySpoolFile(process, snapshot)
	})
}

func recognise(p *job.Process) (job.Recognition, bool) {
	daemons := []string{nodeDaemon, "pbs_server", "pbs_server.bin", "pbs_sched", "pbs_comm", "trqauthd"}
	if slices.Contains(daemons, p.Comm) {
		return job.Recognition{}, true
	}
	for line := range strings.Lines(p.Cgroups) {
		_, rest, _ := strings.Cut(strings.Replace(strings.TrimSpace(line), "/torque/", "/jobid/", 1), "/jobid/")
		if id, _, _ := strings.Cut(rest, "/"); validID(id) {
			return authority.Recognised(Kind, id, job.ByCgroup), true
		}
	}
	// Users export the id by hand to find their nodes; only PBS sets the cookie.
	id := p.Env.Get(idVar)
	return authority.Recognised(Kind, id, job.ByMarker), validID(id) && p.Env.Get(cookieVar) != ""
}

func validID(id string) bool {
	if id == "" || !authority.IsNumber(id[:1]) {
		return false
	}
	withoutBrackets := strings.NewReplacer("[", "", "]", "").Replace(id)
	return job.CheckName(withoutBrackets) == nil
}

// sameJob compares ids, of which either may have its server's name in short.
func sameJob(a, b string) bool {
	return a == b || strings.HasPrefix(a, b+".") || strings.HasPrefix(b, a+".")
}

// Ask implements job.Authority. It asks each server once.
func (p *PBS) Ask(ctx context.Context, subjects []job.Subject) []job.Answer {
	return authority.Apart(subjects, serverOf, func(some []job.Subject) []job.Answer { return p.ask(ctx, some) })
}

func serverOf(subject job.Subject) string {
	_, server, _ := strings.Cut(subject.Owner.ID, ".")
	return server
}

func (p *PBS) ask(ctx context.Context, subjects []job.Subject) []job.Answer {
	s, err := p.status(ctx, authority.IDs(subjects))
	if err != nil {
		return authority.AllFail(subjects, err)
	}
	answers := make([]job.Answer, len(subjects))
	for i, subject := range subjects {
		answers[i] = s.judge(subject, p.machine)
	}
	return answers
}

// Resolve implements job.Authority.
func (p *PBS) Resolve(ctx context.Context, id string, here []job.Subject) (job.Resolution, error) {
	if !validID(id) {
		return job.Resolution{}, fmt.Errorf("%w: a PBS id is like 45 or 45.server", job.ErrNoSuchJob)
	}
	s, err := p.describe(ctx, id)
	r, verdict := s.resolve(id, here)
	if err != nil && !errors.Is(verdict, job.ErrAmbiguous) {
		return r, err
	}
	return r, verdict
}

// covers reports whether an id is a job's own, or that of the array which it is a subjob of.
func covers(id, jobID string) bool {
	array, rest, _ := strings.Cut(jobID, "[")
	_, server, _ := strings.Cut(rest, "]")
	return sameJob(jobID, id) || sameJob(array+"[]"+server, id)
}

func (s status) resolve(id string, here []job.Subject) (r job.Resolution, err error) {
	a, remark := s.find(id)
	if a != nil {
		id = a["id"]
		r.IDs = []string{id}
		r.Users = []string{a.user()}
	}
	// A bare number is the default server's job, which a remark names in full.
	for word := range strings.FieldsSeq(remark) {
		if strings.HasPrefix(word, id+".") {
			id = word
		}
	}
	for _, subject := range here {
		if covers(id, subject.Owner.ID) {
			if !strings.Contains(id, ".") && strings.Contains(subject.Owner.ID, ".") {
				return r, fmt.Errorf("%w: qstat does not say whose job %s is; give the server too, as in %s",
					job.ErrAmbiguous, id, job.ShellQuote("pbs:"+subject.Owner.ID))
			}
			r.IDs = append(r.IDs, subject.Owner.ID)
		}
	}
	for _, listed := range s.jobs {
		if hosts := listed.hosts(); len(hosts) > 0 && covers(id, listed["id"]) {
			r.IDs = job.Union(r.IDs, []string{listed["id"]})
			r.Nodes = job.Union(r.Nodes, hosts)
			r.Occupied = r.Occupied || listed.occupies()
		}
	}
	switch {
	case a != nil || len(r.Nodes) > 0:
		return r, nil
	case strings.Contains(remark, hasFinished):
		return r, errors.New("it has finished, and qstat -x does not list it")
	case strings.Contains(remark, "Unknown Job Id"):
		return r, job.ErrNoSuchJob
	}
	return r, s.silence()
}

// Cancel implements job.Authority.
func (p *PBS) Cancel(ctx context.Context, id string, _ []job.Subject) (job.Cancellation, error) {
	// Grid Engine has a qdel too, which would delete its own job of that number.
	s, err := p.status(ctx, []string{id})
	if err != nil {
		return job.Cancellation{}, err
	}
	if _, remark := s.find(id); remark == "" && len(s.jobs) == 0 {
		return job.Cancellation{}, s.silence()
	}
	_, err = p.runner.Output(ctx, child.Command{Args: []string{"qdel", id}})
	if err != nil && strings.Contains(err.Error(), hasFinished) {
		err = nil
	}
	return job.Cancellation{}, err
}

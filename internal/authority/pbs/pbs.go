// Package pbs recognises the jobs of OpenPBS, PBS Professional and Torque, and
// asks qstat about them.
package pbs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/authority"
	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
)

// Kind is how PBS's jobs are written: pbs:45.server.
const Kind job.Kind = "pbs"

// PBS implements job.Authority.
type PBS struct {
	runner  *child.Runner
	machine job.Machine
}

// New returns the authority.
func New(runner *child.Runner, machine job.Machine) *PBS { return &PBS{runner, machine} }

// Traits implements job.Authority.
func (*PBS) Traits() job.Traits {
	traits := authority.Scheduler(Kind)
	traits.Launcher = job.Launcher{Kind: Kind, Daemon: "pbs_mom", Variable: "PBS_JOBID"}
	return traits
}

// Interest implements job.Authority.
func (*PBS) Interest() job.Interest {
	return job.Interest{Env: []string{"PBS_JOBCOOKIE="}, CgroupText: []string{"/jobid/", "/torque/"}}
}

// Recognise implements job.Authority.
func (p *PBS) Recognise(snapshot *job.Snapshot) map[int]job.Recognition {
	return authority.Each(snapshot, p.machine, recognise)
}

func recognise(p *job.Process) (job.Recognition, bool) {
	daemons := []string{"pbs_mom", "pbs_server", "pbs_server.bin", "pbs_sched", "pbs_comm", "trqauthd"}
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
	id := p.Env.Get("PBS_JOBID")
	return authority.Recognised(Kind, id, job.ByMarker), validID(id) && p.Env.Get("PBS_JOBCOOKIE") != ""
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

// attributes are one job's, from qstat -f.
type attributes map[string]string

// status is qstat's answer. Each id gets a listing or a remark of its own, so
// that silence about one is never taken for its absence.
type status struct {
	jobs    []attributes
	remarks []string
}

func (p *PBS) status(ctx context.Context, ids []string) (s status, err error) {
	// Plain -f is the only form that every PBS has and that does not truncate ids.
	args := append([]string{"qstat", "-f"}, ids...)
	result, err := p.runner.Run(ctx, child.Command{Args: args, Env: []string{"TZ=UTC", "LC_ALL=C"}})
	if err != nil {
		return s, err
	}
	s.remarks = strings.Split(strings.TrimSpace(string(result.Stderr)), "\n")
	for line := range strings.Lines(strings.ReplaceAll(string(result.Stdout), "\n\t", "")) {
		if id, ok := strings.CutPrefix(line, "Job Id:"); ok {
			s.jobs = append(s.jobs, attributes{"id": strings.TrimSpace(id)})
		} else if key, value, ok := strings.Cut(line, " = "); ok && len(s.jobs) > 0 {
			// A later line with the same key comes from a newline in a variable.
			if a, key := s.jobs[len(s.jobs)-1], strings.TrimSpace(key); a[key] == "" {
				a[key] = strings.TrimSpace(value)
			}
		}
	}
	return s, nil
}

func (s status) find(id string) (a attributes, remark string) {
	if i := slices.IndexFunc(s.jobs, func(a attributes) bool { return sameJob(a["id"], id) }); i >= 0 {
		return s.jobs[i], ""
	}
	for _, line := range s.remarks {
		if slices.ContainsFunc(strings.Fields(line), func(word string) bool { return sameJob(word, id) }) {
			return nil, line
		}
	}
	return nil, ""
}

func (s status) silence() error {
	return errors.New(cmp.Or(s.remarks[0], "qstat said nothing about it"))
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
		switch a, remark := s.find(subject.Owner.ID); {
		case a != nil:
			answers[i] = p.judge(a, subject)
		case strings.Contains(remark, "Job has finished"):
			answers[i] = job.Answer{Verdict: job.Ended, Why: "finished"}
		// Only an id with its server's name is sure to be asked of that server.
		case strings.Contains(remark, "Unknown Job Id") && strings.Contains(subject.Owner.ID, "."):
			answers[i] = job.Answer{Verdict: job.Ended, Absent: true, Why: "PBS no longer knows it"}
		case remark != "":
			answers[i] = job.Failure(errors.New(remark))
		default:
			answers[i] = job.Failure(s.silence())
		}
	}
	return answers
}

func (a attributes) time(keys ...string) time.Time {
	for _, key := range keys {
		if t, err := time.Parse(time.ANSIC, a[key]); err == nil {
			return t
		}
	}
	return time.Time{}
}

func (p *PBS) judge(a attributes, subject job.Subject) job.Answer {
	state := a["job_state"]
	answer := job.Answer{Verdict: job.Wanted, Why: "state " + state}
	runs, _ := strconv.Atoi(cmp.Or(a["run_count"], a["start_count"])) // absent before the first
	began := a.time("ctime")
	switch state {
	case "E", "F", "X", "C":
		answer.Verdict = job.Ended
		answer.EndedAt = a.time("obittime", "comp_time", "mtime")
		return answer
	case "Q", "H", "W":
		if runs > 0 {
			answer.Verdict = job.Ended
			answer.Why = "requeued, " + answer.Why
			answer.EndedAt = a.time("mtime")
			return answer
		}
	case "R", "S", "U", "B":
		if runs > 1 {
			began = a.time("stime", "start_time")
		}
	default: // moved, or in transit
		return job.Failure(fmt.Errorf("its state %q does not say whether it runs here", state))
	}
	earlier := func(process *job.Process) bool {
		return !began.IsZero() && p.machine.Started(process.ID).Before(began.Add(-authority.ClockSkew))
	}
	if slices.ContainsFunc(subject.Processes, earlier) {
		answer.Earlier = earlier
		answer.EndedAt = began
	}
	return answer
}

// Resolve implements job.Authority.
func (p *PBS) Resolve(ctx context.Context, id string, here []job.Subject) (r job.Resolution, err error) {
	if !validID(id) {
		return r, fmt.Errorf("%w: a PBS id is like 45 or 45.server", job.ErrNoSuchJob)
	}
	s, err := p.status(ctx, []string{id})
	a, remark := s.find(id)
	if a != nil {
		id = a["id"]
		r.IDs = []string{id}
	}
	// A bare number is the default server's job, which a remark names in full.
	for word := range strings.FieldsSeq(remark) {
		if strings.HasPrefix(word, id+".") {
			id = word
		}
	}
	for _, subject := range here {
		// 45[] stands for every subjob of the array.
		array, rest, _ := strings.Cut(subject.Owner.ID, "[")
		_, server, _ := strings.Cut(rest, "]")
		if sameJob(subject.Owner.ID, id) || sameJob(array+"[]"+server, id) {
			if !strings.Contains(id, ".") && strings.Contains(subject.Owner.ID, ".") {
				return r, fmt.Errorf("%w: qstat does not say whose job %s is; give the server too, as in pbs:%s",
					job.ErrAmbiguous, id, subject.Owner.ID)
			}
			r.IDs = append(r.IDs, subject.Owner.ID)
		}
	}
	for chunk := range strings.FieldsFuncSeq(a["exec_host"], func(r rune) bool { return r == '+' }) {
		host, _, _ := strings.Cut(strings.Replace(chunk, ":", "/", 1), "/")
		r.Nodes = append(r.Nodes, host)
	}
	switch {
	case err != nil || a != nil || strings.Contains(remark, "Job has finished"):
		return r, err
	case strings.Contains(remark, "Unknown Job Id"):
		return r, job.ErrNoSuchJob
	}
	return r, s.silence()
}

// Cancel implements job.Authority.
func (p *PBS) Cancel(ctx context.Context, id string, _ []job.Subject) (job.Cancellation, error) {
	_, err := p.runner.Output(ctx, child.Command{Args: []string{"qdel", id}})
	if err != nil && strings.Contains(err.Error(), "Job has finished") {
		err = nil
	}
	return job.Cancellation{}, err
}

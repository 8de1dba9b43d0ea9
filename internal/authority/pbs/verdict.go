package pbs

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/authority"
	"github.com/quench-run/quench/internal/job"
)

// judge gives the verdict on one job. It uses the machine only to look up parents and start times.
func (s status) judge(subject job.Subject, machine job.Machine) job.Answer {
	switch a, remark := s.find(subject.Owner.ID); {
	case a != nil:
		return a.judge(subject, machine)
	case strings.Contains(remark, hasFinished):
		return job.Answer{Verdict: job.Ended, Why: "finished"}
	// Only an id with its server's name is sure to be asked of that server.
	case strings.Contains(remark, "Unknown Job Id") && strings.Contains(subject.Owner.ID, "."):
		return job.Answer{Verdict: job.Ended, Absent: true, Why: "PBS no longer knows it"}
	case remark != "":
		return job.Failure(errors.New(remark))
	}
	return job.Failure(s.silence())
}

func (a attributes) judge(subject job.Subject, machine job.Machine) job.Answer {
	state := a["job_state"]
	answer := job.Answer{Verdict: job.Wanted, Why: "state " + state}
	runs, _ := strconv.Atoi(cmp.Or(a["run_count"], a["start_count"])) // absent before the first
	began := a.time("ctime")
	var cookies verdicts
	if a.occupies() {
		answer.Began = a.time("stime", "start_time")
	}
	switch state {
	case "E", "F", "X", "C":
		answer.Verdict = job.Ended
		answer.Began = a.time("stime", "start_time")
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
			session, _ := strconv.Atoi(a["session_id"])
			cookies = tellApart(attemptsOf(subject.Processes, session, machine), began)
		}
	default: // moved, or in transit
		return job.Failure(fmt.Errorf("its state %q does not say whether it runs here", state))
	}
	earlier := func(p *job.Process) bool {
		if verdict, judged := cookies[p.Env.Get(cookieVar)]; judged {
			return verdict == job.Ended
		}
		return wellBefore(machine.Started(p.ID), began)
	}
	if slices.ContainsFunc(subject.Processes, earlier) {
		answer.Earlier = earlier
		answer.EndedAt = began
	}
	return answer
}

// wellBefore compares a time of this machine with one of the server, which may be zero.
func wellBefore(here, there time.Time) bool {
	return !there.IsZero() && here.Before(there.Add(-authority.ClockSkew))
}

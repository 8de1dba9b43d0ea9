package condor

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/authority"
	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
)

// The values of JobStatus.
const (
	idle = iota + 1
	running
	removed
	completed
	held
	transferring
	suspended
)

// ad is a job as its schedd has it.
type ad struct {
	Cluster    int    `json:"ClusterId"`
	Proc       int    `json:"ProcId"`
	Status     int    `json:"JobStatus"`
	GlobalID   string `json:"GlobalJobId"`
	Entered    int64  `json:"EnteredCurrentStatus"`
	Started    int    `json:"JobCurrentStartDate"`
	RemoteHost string `json:"RemoteHost"`
}

func (a ad) id() string { return fmt.Sprintf("%d.%d", a.Cluster, a.Proc) }

func validID(id string) bool {
	cluster, proc, hasProc := strings.Cut(id, ".")
	return authority.IsNumber(cluster) && (!hasProc || authority.IsNumber(proc))
}

// schedd is the name of the job's own schedd, or "" for the local one. It comes
// from a file that the job can write, so it must be a name and not an address.
func (s slot) schedd() string {
	name, _, _ := strings.Cut(s.ad["globaljobid"], "#")
	if strings.HasPrefix(name, "-") || job.CheckName(strings.ReplaceAll(name, "@", "")) != nil {
		return ""
	}
	return name
}

func named(tool, schedd string) []string {
	if schedd == "" {
		return []string{tool}
	}
	return []string{tool, "-name", schedd}
}

func (c *Condor) queue(ctx context.Context, schedd string, ids []string) (ads []ad, err error) {
	var clusters []string
	for _, id := range ids {
		cluster, _, _ := strings.Cut(id, ".")
		clusters = job.Union(clusters, []string{cluster})
	}
	result, err := c.runner.Run(ctx, child.Command{Args: append(named("condor_q", schedd), "-allusers", "-json",
		"-attributes", "ClusterId,ProcId,JobStatus,GlobalJobId,EnteredCurrentStatus,JobCurrentStartDate,RemoteHost",
		"-constraint", "member(ClusterId, {"+strings.Join(clusters, ",")+"})")})
	err = cmp.Or(err, result.Err("condor_q"))
	if err != nil {
		return nil, err
	}
	// No match is no output at all, even with -json.
	if said := bytes.TrimSpace(result.Stderr); len(bytes.TrimSpace(result.Stdout)) == 0 && len(said) > 0 {
		return nil, fmt.Errorf("condor_q: %.200s", said)
	} else if len(bytes.TrimSpace(result.Stdout)) == 0 {
		return nil, nil
	}
	if err := json.Unmarshal(result.Stdout, &ads); err != nil {
		return nil, fmt.Errorf("condor_q's answer is damaged: %w", err)
	}
	return ads, nil
}

func (c *Condor) slotOf(subject job.Subject) slot {
	c.mu.Lock()
	defer c.mu.Unlock()
	return *cmp.Or(c.slots[subject.Scope], &slot{})
}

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
	for _, subject := range subjects {
		if s := c.slotOf(subject); s.id == "" {
			answers = append(answers, c.judgeNameless(s, subject))
		} else if ads, err := queue(); err != nil {
			answers = append(answers, job.Failure(err))
		} else {
			answers = append(answers, c.judge(ads, subject))
		}
	}
	return answers
}

// starterLives is true where that is not known. A process with the starter's
// PID that is younger than the whole job is a stranger.
func (c *Condor) starterLives(s slot, subject job.Subject) bool {
	p := c.machine.Read(s.starter)
	startedAfter := func(member *job.Process) bool { return p.Start <= member.Start }
	return s.starter == 0 || c.machine.Hidden(s.starter) ||
		p != nil && slices.ContainsFunc(subject.Processes, startedAfter)
}

func (c *Condor) judge(ads []ad, subject job.Subject) job.Answer {
	s := c.slotOf(subject)
	global := s.ad["globaljobid"]
	// The GlobalJobId has the time of submission, so a reused id differs in it.
	i := slices.IndexFunc(ads, func(a ad) bool {
		return a.id() == s.id && (global == "" || a.GlobalID == "" || a.GlobalID == global)
	})
	if s.schedd() == "" && (i < 0 || ads[i].Status != running) {
		return job.Failure(errors.New("its ad names no schedd, so there is no telling whom to ask"))
	}
	if i < 0 {
		return job.Answer{Verdict: job.Ended, Absent: true, Why: "no longer in the queue of " + s.schedd()}
	}
	a := ads[i]
	names := map[int]string{
		idle:         "idle",
		running:      "running",
		removed:      "removed",
		completed:    "completed",
		held:         "held",
		transferring: "transferring output",
		suspended:    "suspended",
	}
	answer := job.Answer{Verdict: job.Wanted, Why: names[a.Status]}
	if a.Entered > 0 {
		answer.EndedAt = time.Unix(a.Entered, 0)
	}
	started := number(s.ad["jobcurrentstartdate"])
	switch {
	case answer.Why == "":
		return job.Failure(fmt.Errorf("its status %d is not one that quench knows", a.Status))
	case a.Status == removed || a.Status == completed:
		answer.Verdict = job.Ended
	case c.starterLives(s, subject):
	case a.Status == idle || a.Status == held || started > 0 && a.Started > started:
		answer.Earlier = func(*job.Process) bool { return true }
	}
	return answer
}

// judgeNameless is for a job whose id has gone with its scratch folder. No
// schedd can be asked, but the startd removes that folder only after a job.
func (c *Condor) judgeNameless(s slot, subject job.Subject) job.Answer {
	inAnothersJob := func(p *job.Process) bool { return authority.InAnothersJob(p, Kind, c.machine) }
	switch {
	case s.starter == 0 && s.scratch == "" && os.Geteuid() == 0: // only root sees every starter's children
		return job.Answer{Verdict: job.Ended, Absent: true, Why: "no running job has its tracking group or account"}
	case s.starter == 0:
		return job.Failure(errors.New("neither its ad nor its starter can be found"))
	case c.starterLives(s, subject):
		return job.Answer{Verdict: job.Wanted, Why: "its starter is alive"}
	case slices.ContainsFunc(subject.Processes, inAnothersJob):
		return job.Failure(errors.New("it is in another scheduler's job, so its starter may be on another machine"))
	case s.scratch == "":
		return job.Answer{Verdict: job.Ended, Absent: true, Why: "its starter is dead"}
	}
	for _, p := range subject.Processes {
		// The root of a process that has exited, or is not ours, says nothing.
		err := c.machine.As(p, func() error {
			_, err := os.Stat(inRoot(p, s.scratch))
			if _, rootErr := os.Stat(inRoot(p, "/")); rootErr != nil {
				return os.ErrPermission
			}
			return err
		})
		if errors.Is(err, fs.ErrNotExist) {
			return job.Answer{Verdict: job.Ended, Absent: true, Why: "its starter is dead and its scratch folder gone"}
		}
	}
	return job.Failure(errors.New("its starter is dead, but its scratch folder may remain, and its ad cannot be read"))
}

// scheddOf returns the schedd of the jobs here that an id stands for.
func (c *Condor) scheddOf(id string, here []job.Subject) (schedd string, ids []string, err error) {
	var schedds []string
	for _, subject := range here {
		if subject.Owner.ID == id || strings.HasPrefix(subject.Owner.ID, id+".") {
			ids = append(ids, subject.Owner.ID)
			schedds = job.Union(schedds, []string{c.slotOf(subject).schedd()})
		}
	}
	if len(schedds) > 1 {
		return "", nil, fmt.Errorf("%w: %s both have a job %s here; pick from `quench show`, and use --pid",
			job.ErrAmbiguous, strings.Join(schedds, " and "), id)
	}
	return cmp.Or(schedds...), ids, nil
}

// Resolve implements job.Authority.
func (c *Condor) Resolve(ctx context.Context, id string, here []job.Subject) (r job.Resolution, err error) {
	schedd, ids, err := c.scheddOf(id, here)
	r.IDs = ids
	if err != nil || !validID(id) {
		return r, cmp.Or(err, job.ErrNoSuchJob)
	}
	ads, err := c.queue(ctx, schedd, []string{id})
	ads = slices.DeleteFunc(ads, func(a ad) bool { return a.id() != id && !strings.HasPrefix(a.id(), id+".") })
	for _, a := range ads {
		r.IDs = append(r.IDs, a.id())
		if a.RemoteHost != "" {
			r.Nodes = append(r.Nodes, hostOf(a.RemoteHost))
		}
	}
	if err == nil && len(ads) == 0 {
		err = job.ErrNoSuchJob
	}
	return r, err
}

// hostOf drops the slot from slot1_2@node.
func hostOf(slotName string) string { return slotName[strings.LastIndexByte(slotName, '@')+1:] }

// Cancel implements job.Authority.
func (c *Condor) Cancel(ctx context.Context, id string, here []job.Subject) (job.Cancellation, error) {
	schedd, _, err := c.scheddOf(id, here)
	if err == nil {
		_, err = c.runner.Output(ctx, child.Command{Args: append(named("condor_rm", schedd), id)})
	}
	if err != nil && strings.Contains(err.Error(), "already marked for removal") {
		err = nil
	}
	return job.Cancellation{}, err
}

// Nodes implements job.NodeLister: where the user's latest jobs last ran.
func (c *Condor) Nodes(ctx context.Context, user string) (nodes []string) {
	args := []string{"condor_history", "-limit", "1000", "-af", "LastRemoteHost"}
	if user != "" {
		args = slices.Insert(args, 1, user)
	}
	out, _ := c.runner.Output(ctx, child.Command{Args: args}) // most machines have no HTCondor
	for slotName := range strings.FieldsSeq(string(out)) {
		if slotName != "undefined" {
			nodes = append(nodes, hostOf(slotName))
		}
	}
	return nodes
}

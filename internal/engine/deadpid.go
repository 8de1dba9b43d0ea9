package engine

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/plan"
)

// A PID that was copied from a driver's list may be dead, while others keep its memory.

// estate is what is known of the GPU memory that is listed under a dead PID.
type estate struct {
	rows    []job.Share
	reading job.Reading
	// devices are those that list it, and heirs the jobs that are proven to keep it.
	devices []job.Occupancy
	heirs   []*plan.Step
	// unlisted means that a driver which might have listed it has failed.
	unlisted bool
}

func (e *Engine) estateOf(ctx context.Context, pid int) (s estate) {
	if !e.Host.Devices.Present() {
		return s
	}
	v, err := e.survey(ctx, surveying{devices: true})
	if err != nil {
		return estate{unlisted: true}
	}
	s.reading = v.reading()
	for _, d := range v.devices {
		s.unlisted = s.unlisted || d.Accounting == job.ByDriver && !d.Listed && len(d.Holders) > 0
		if i := slices.IndexFunc(d.Clients, func(c job.Client) bool { return c.PID == pid && c.Ghost() }); i >= 0 {
			s.rows = append(s.rows, job.Share{Device: d.Key(), PID: pid, Bytes: d.Clients[i].Bytes})
			s.devices = append(s.devices, d)
		}
	}
	for _, step := range v.steps {
		if slices.ContainsFunc(step.Heirs, func(heir job.Heir) bool { return heir.Of == pid }) {
			s.heirs = append(s.heirs, step)
		}
	}
	return s
}

// heirIDs returns the topmost processes that keep pid's memory. Their jobs may have other ranks too.
func (s estate) heirIDs(pid int) (ids []job.ID) {
	for _, step := range s.heirs {
		for _, heir := range step.Heirs {
			if heir.Of == pid {
				ids = append(ids, heir.ID)
			}
		}
	}
	return ids
}

// selectDeadPID plans the cancel of the group or session that a dead PID has led, and of the heirs of its memory.
func (e *Engine) selectDeadPID(ctx context.Context, pid int, now uint64, users job.Users) (plan.Step, error) {
	if leader := e.Host.Processes.Leader(pid); leader != 0 && leader != pid {
		const text = "%d is a thread; give its process, the Tgid in /proc/%[1]d/status"
		return plan.Step{}, job.Usage(fmt.Errorf(text, pid))
	}
	step := e.pidStep(e.groupOfDead(ctx, pid, now), users)
	step.Target.Adoption.DeadRoot = pid
	switch s := e.estateOf(ctx, pid); {
	case len(s.rows) > 0:
		step.Target.Claim = judge.Listed(nil, s.rows, s.reading)
		for _, id := range s.heirIDs(pid) {
			if p, _ := e.Host.Read(id.PID); p != nil && p.ID == id && users.Covers(p.UID) {
				heir := job.Member{Process: p, Evidence: []job.Evidence{job.ByDevice}}
				step.Target.Seen = append(step.Target.Seen, heir)
			}
		}
		step.Doubts = []job.Gap{job.Remark.Gap(fmt.Sprintf("pid %d %s", pid, s.summary(pid)))}
	case s.unlisted:
		const text = "pid %d is dead, but the driver cannot say whether others keep its GPU memory; see: quench gpu"
		step.Doubts = []job.Gap{job.NotAsked.Gap(fmt.Sprintf(text, pid))}
	default:
		step.Doubts = []job.Gap{alreadyGone(pid)}
	}
	return step, nil
}

// groupOfDead ties a dead PID to the group that has its number now, since that may be reused while a driver answers.
func (e *Engine) groupOfDead(ctx context.Context, pid int, now uint64) attribute.PIDRule {
	rule := attribute.ForDeadPID(pid, now)
	snapshot, err := e.Host.Processes.Scan(ctx, rule.Interest())
	if err != nil {
		return rule // The stop's first look has to do it.
	}
	return rule.After(snapshot, e.listing())
}

func (s estate) summary(pid int) string {
	var heirs []string
	for _, id := range s.heirIDs(pid) {
		heirs = append(heirs, fmt.Sprint(id.PID))
	}
	text := "is dead, but the driver lists its memory on " + gpus(s.devices)
	if len(heirs) == 0 {
		return text + "; likely " + s.devices[0].Likely
	}
	return text + ", which is kept by pid " + strings.Join(heirs, ", ")
}

// explainDead corrects the diagnosis of a dead or defunct PID that a driver still lists.
func (e *Engine) explainDead(ctx context.Context, pid int, found []job.Diagnosis) []job.Diagnosis {
	s := e.estateOf(ctx, pid)
	if len(s.rows) == 0 {
		return found
	}
	d := job.Diagnosis{PID: pid, Command: "[exited]", Cause: job.CauseMemoryKept, Evidence: []string{}}
	if len(found) > 0 {
		d = found[0]
	}
	d.Summary = "it " + s.summary(pid)
	d.NextSteps = []string{"quench gpu"}
	for _, id := range s.heirIDs(pid) {
		if p, _ := e.Host.Read(id.PID); p != nil {
			const text = "%s has inherited its open GPU: %.80s"
			d.Evidence = append(d.Evidence, fmt.Sprintf(text, p.Describe(), job.Redact(p.Command())))
			d.NextSteps = []string{fmt.Sprint("quench cancel --pid ", pid)}
		}
	}
	return []job.Diagnosis{d}
}

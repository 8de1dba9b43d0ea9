package diagnose

import (
	"fmt"
	"slices"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
)

// strays reports each job that uses a GPU which no scheduler has given it.
func (c *checks) strays(m Machine) {
	if len(m.Schedulers) == 0 {
		return
	}
	for _, j := range m.Jobs {
		used := slices.IndexFunc(j.GPUs, func(u job.Use) bool { return u.Proven })
		if used < 0 || j.Empty() || scheduled(j, m) {
			continue
		}
		holder := j.Members[max(0, slices.IndexFunc(j.Members, func(p job.Member) bool { return len(p.Holds) > 0 }))]
		const text = "%s of %s uses GPU %d outside any scheduler's job"
		detail := fmt.Sprintf(text, holder.Describe(), j.User, j.GPUs[used].Index)
		c.add(job.StatusAttention, "stray", detail, fmt.Sprint("quench why ", holder.PID))
	}
}

// scheduled reports whether a job is a scheduler's, or lies inside one as a run or a container may.
func scheduled(j job.Job, m Machine) bool {
	labelled := func(l job.Launcher) bool {
		return slices.ContainsFunc(j.Members, func(p job.Member) bool { return p.Env.Get(l.Variable) != "" })
	}
	return slices.ContainsFunc(m.Schedulers, func(t job.Traits) bool {
		hasIt := func(other job.Job) bool {
			first := j.Members[0].Process
			isMember := slices.Contains(other.IDs(), first.ID)
			inItsTmux := slices.ContainsFunc(other.Spared, func(p job.Exempt) bool { return p.ID == first.ID })
			return other.Owner.Kind == t.Kind && (isMember || inItsTmux || mayBeWorkerOf(first, other))
		}
		return slices.ContainsFunc(t.Launchers(), labelled) || slices.ContainsFunc(m.Jobs, hasIt)
	})
}

// mayBeWorkerOf reports whether p has wiped its variables, and may have had those of a job that has not ended.
// The job's processes may all be younger than p, since an earlier step may have started that.
func mayBeWorkerOf(p *job.Process, j job.Job) bool {
	sameUser := func(m job.Member) bool { return m.UID == p.UID }
	wiped := p.Anonymous() && p.Container.ID == "" && (attribute.Retitled(p) || attribute.Reparented(p, nil))
	return j.Verdict != job.Ended && wiped && slices.ContainsFunc(j.Members, sameUser)
}

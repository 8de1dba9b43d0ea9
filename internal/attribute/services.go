package attribute

import (
	"fmt"
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

const (
	// inUse is why a service is spared, whatever it is called.
	inUse = "a service with a client outside the job"
	// mayBeRetry is why what it has started since its job's earlier attempt is left in doubt.
	mayBeRetry = "runs beneath a service that an earlier stop has spared, and may be a client's work or the next attempt"
	// poolSize is how many like children of one parent are taken for a pool of workers.
	poolSize = 64
)

// MayServe returns the members that are worth asking whom they serve. The workers of a pool are not.
func MayServe(members []job.Member) (candidates []*job.Process) {
	type kind struct {
		parent int
		comm   string
	}
	siblings := map[kind]int{}
	for _, m := range members {
		siblings[kind{m.PPID, m.Comm}]++
	}
	for _, m := range members {
		if siblings[kind{m.PPID, m.Comm}] < poolSize {
			candidates = append(candidates, m.Process)
		}
	}
	return candidates
}

// isService reports whether a process of the job is spared for the sake of its outside clients.
// The job's own work never is: what holds a GPU, or is the command that was run.
func (w *walk) isService(p *job.Process, f Finding, from heritage) bool {
	// Outside a run, that command is the oldest process, unless that has lost its parent as a daemon does.
	first := w.oldest != nil && w.oldest.ID == p.ID && p.PPID > 1
	_, ofRun := w.rule.(RunRule)
	named := !ofRun && !w.byVariable() && !from.member || OwnAct(f.Evidence)
	if len(p.Holds) > 0 || first || named {
		return false
	}
	return w.Services[p.ID] == job.ServesOutsiders || w.ofSharedCluster(p, from)
}

// OfService reports whether a process that was spared for this reason is a service, or runs beneath one.
func OfService(reason string) bool { return strings.HasSuffix(reason, inUse) }

// ServicesAmong returns the part of a handover that is about the services among these members, and what is beneath them.
func ServicesAmong(members []job.Member, h job.Handover, snapshot *job.Snapshot) job.Handover {
	var services []*job.Process
	for _, m := range members {
		if slices.Contains(h.Daemons, m.ID) && slices.Contains(h.Sheltered, m.ID) {
			services = append(services, m.Process)
		}
	}
	return h.Only(snapshot.Beneath(services).Has)
}

// isFormerService reports whether an earlier stop has spared p for its clients. This one has then never asked about it.
func (w *walk) isFormerService(p *job.Process) bool {
	return slices.Contains(w.Handover.Daemons, p.ID) && w.Services[p.ID] != job.ServesOutsiders
}

// mayBeTheJob reports whether a service is the oldest process that is known of its job. If an earlier
// stop of a row has spared it, that has seen more of the job, and has recorded any doubt that it had.
func (w *walk) mayBeTheJob(service *job.Process) bool {
	judged := OfRow(w.rule) && w.isFormerService(service)
	return w.oldest != nil && w.oldest.ID == service.ID && !judged
}

// beneathFormerService is what the children of such a service inherit.
func (w *walk) beneathFormerService(service *job.Process) heritage {
	next := beneathDaemon(service)
	next.retry = slices.Contains(w.BeforeRequeue.Daemons, service.ID)
	return next
}

// beneathService is what the children of a service inherit. Those that hold a GPU are the job's
// all the same, unless it is the service's purpose to run its clients' work on GPUs.
func (w *walk) beneathService(p *job.Process, from heritage) heritage {
	reason := fmt.Sprintf("runs beneath %s (pid %d), %s", p.Program(), p.PID, inUse)
	return heritage{shelter: &job.Exempt{Why: job.Shared, Reason: reason}, service: !w.ofSharedCluster(p, from)}
}

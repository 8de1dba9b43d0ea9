package stop

import (
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/host"
	"github.com/quench-run/quench/internal/job"
)

// findServices asks whom the new members of these jobs serve, and attributes the
// snapshot again if one has clients outside them all. Each member is asked about once, before its first signal.
func findServices(h *host.Host, trackers []*tracker, snapshot *job.Snapshot) {
	var pids []int
	for _, t := range trackers {
		for _, p := range attribute.MayServe(t.last.Members) {
			if _, asked := t.context.Services[p.ID]; !asked {
				t.context.Services[p.ID] = job.ServesNobody
				pids = append(pids, p.PID)
			}
		}
	}
	if len(pids) == 0 {
		return
	}
	services := h.Processes.Serving(pids, func() []int { return inside(trackers, snapshot) })
	for _, t := range trackers {
		shared := false
		for _, m := range t.last.Members {
			service := services[m.PID]
			// Apptainer's helper may hide its descriptors.
			if service == job.ServesNobody && strings.HasPrefix(m.Comm, "squashfuse") {
				service = job.ServesFiles
			}
			if service != job.ServesNobody {
				t.context.Services[m.ID] = service
				shared = shared || service == job.ServesOutsiders
			}
		}
		if shared {
			t.attribute(snapshot, t.context)
		}
	}
}

// recallServices spares those of a row's members that an ended run has spared as services, with their clients' work.
func (t *tracker) recallServices(snapshot *job.Snapshot) {
	if !attribute.OfRow(t.Rule) {
		return
	}
	var spared job.Handover
	for _, m := range t.last.Members {
		if m.Tag.OfRun() && !t.runsAsked[m.Label()] {
			t.runsAsked[m.Label()] = true
			spared = spared.With(attribute.ServicesAmong(t.last.Members, t.nested.HandedOver(m.Process), snapshot))
		}
	}
	if len(spared.Daemons) == 0 {
		return
	}
	t.context.Handover = t.context.Handover.With(spared)
	t.context.BeforeRequeue = t.context.BeforeRequeue.With(spared) // The row may have gone on since that run.
	t.attribute(snapshot, t.context)
}

// inside returns the PIDs of all that is being stopped.
func inside(trackers []*tracker, snapshot *job.Snapshot) (pids []int) {
	for _, t := range trackers {
		for _, m := range t.last.Members {
			pids = append(pids, m.PID)
		}
		for _, p := range snapshot.Beneath(t.last.Keepers).Processes {
			pids = append(pids, p.PID)
		}
	}
	return pids
}

// fileServers returns the members that serve files to the rest, with their own helpers, such
// as the ssh of an sshfs. The command that was run is none, and neither is what holds a GPU.
func (t *tracker) fileServers() (ids []job.ID) {
	serves := map[int]bool{}
	for _, m := range t.members {
		named := slices.Contains(m.Evidence, job.ByPID) || t.Run != nil && m.ID == t.Run.Main
		helper := t.context.Services[m.ID] == job.ServesFiles || serves[m.PPID]
		if helper && !named && len(m.Holds) == 0 {
			serves[m.PID] = true
			ids = append(ids, m.ID)
		}
	}
	return ids
}

package attribute

import (
	"fmt"
	"slices"

	"github.com/quench-run/quench/internal/job"
)

// This file is about what runs in the windows of a tmux or screen server that a job has started.

// withItsServer is how soon after a tmux server its first window opens, in ticks of 10 ms.
const withItsServer = 50

// workInAWindow returns a gap for the job's work in a spared tmux or screen server, as after
// `RUN_ID=7 tmux new -d train`. That is whatever holds a GPU there, or a first window that is all that the job has.
func (w *walk) workInAWindow() (gaps []job.Gap) {
	if !w.byVariable() || OfScheduler(w.rule) {
		return nil
	}
	nothingElse := w.found.Empty() && len(w.Known) == 0
	for _, p := range w.found.Spared {
		// An ssh master may be running the job's command too.
		onlyServes := SharedDaemon(p.Process, w.Daemons) && p.Program() != "ssh"
		if p.Why != job.Shared || p.IsShell() || onlyServes {
			continue
		}
		trains := MayUseGPU(p.Process) && w.inWindowOf(p.Process, w.servers)
		switch server := w.firstWindowOf(p.Process); {
		case server != nil && nothingElse && !slices.Contains(w.Handover.Daemons, server.ID):
			const text = "is all that was found of the job, and runs beneath %s; " +
				"to stop that server with all of its windows, add --include-shared"
			gaps = append(gaps, job.OwnWorkSpared.About(p.Process, fmt.Sprintf(text, server.Describe())))
		case trains && !BegunAfterwards(p.Process, w.snapshot, w.Handover):
			gaps = append(gaps, job.OwnWorkSpared.About(p.Process, "may be the job's own work, in a window of its server"))
		}
	}
	return gaps
}

// inWindowOf reports whether p has begun in a window of one of these servers.
func (w *walk) inWindowOf(p *job.Process, servers []job.ID) bool {
	pids := ServersOf(p, w.snapshot)
	return slices.ContainsFunc(servers, func(s job.ID) bool { return s.PID != p.PID && slices.Contains(pids, s.PID) })
}

// ServersOf returns the tmux and screen servers in whose window p has begun. A new title may have wiped its variables.
func ServersOf(p *job.Process, snapshot *job.Snapshot) []int {
	pids := job.WindowOf(p.Env)
	for above := range p.Ancestors(snapshot.Parent) {
		if multiplexer(above) && SharedDaemon(above, nil) {
			pids = append(pids, above.PID)
		}
	}
	return pids
}

func multiplexer(p *job.Process) bool {
	return slices.Contains([]string{"tmux: server", "tmux", "screen", "SCREEN"}, p.Program())
}

// hangUps warns of the other jobs in the windows of a server that is stopped with this one.
func (w *walk) hangUps() (gaps []job.Gap) {
	if !w.IncludeShared {
		return nil
	}
	var servers []job.ID
	taken := map[job.ID]bool{}
	for _, m := range w.found.Members {
		taken[m.ID] = true
		if SharedDaemon(m.Process, w.Daemons) {
			servers = append(servers, m.ID)
		}
	}
	for _, p := range w.snapshot.Processes {
		parent := w.snapshot.Parent(p)
		firstLeft := !taken[p.ID] && parent != nil && taken[parent.ID] && !slices.Contains(w.found.Keepers, p)
		if firstLeft && w.inWindowOf(p, servers) {
			const text = " gets no signal from quench, but may die of the hang-up when --include-shared stops its server"
			gaps = append(gaps, job.Remark.Gap(p.Describe()+text))
		}
	}
	return gaps
}

// firstWindowOf returns the server in whose first window p runs, or nil.
func (w *walk) firstWindowOf(p *job.Process) *job.Process {
	servers := ServersOf(p, w.snapshot)
	for window := p; w.snapshot.Parent(window) != nil; window = w.snapshot.Parent(window) {
		server := w.snapshot.Parent(window)
		if slices.Contains(servers, server.PID) && window.Start <= server.Start+withItsServer {
			return server
		}
	}
	return nil
}

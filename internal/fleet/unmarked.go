package fleet

import (
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
)

// Plain ssh forwards no marker. So each node tells of its unmarked GPU holders, and the quench
// that has asked, which knows when the run began, judges them. An older node tells of none.

// Unmarked returns this node's, if the request may be the cancel of a run.
func (c *Client) Unmarked(ctx context.Context, request Request, launchers []job.Launcher) (all []job.Unmarked) {
	h := c.Host
	if len(request.Cancel.OwnRuns()) == 0 || !h.Devices.Present() || request.From == h.Place {
		return nil
	}
	snapshot, err := h.Processes.Scan(ctx, job.Interest{Holders: true, Full: true})
	if err != nil {
		return nil // The cancel's own scans have failed too.
	}
	caller := sshClient(h.Getenv(sshVar))
	for _, p := range snapshot.Processes {
		fromCaller := caller != "" && sshClient(p.Env.Get(sshVar)) == caller && p.Env.Get("SSH_TTY") == ""
		// The command of that ssh may have put the rank in a tmux window, or in a run of its own.
		mayBeRank := attribute.Unmarked(p, launchers) || fromCaller && attribute.Unmanaged(p, launchers)
		if len(p.Holds) > 0 && p.UID == h.UID && p.PPID != h.Self.PID && mayBeRank {
			all = append(all, job.Unmarked{
				PID: p.PID, Comm: p.Comm, Age: time.Since(h.Processes.Started(p.ID)),
				FromCaller: fromCaller, InRun: attribute.InRun(p),
			})
		}
	}
	return all
}

// sshVar starts with the address of the client.
const sshVar = "SSH_CONNECTION"

func sshClient(connection string) string {
	address, _, _ := strings.Cut(connection, " ")
	return address
}

// Suspects returns the gaps that the nodes' unmarked holders leave in the outcome of a run.
func (s Stopped) Suspects(launch judge.Launch) (gaps []job.Gap) {
	launch.OverSSH = launch.OverSSH || s.OverSSH
	for _, host := range slices.Sorted(maps.Keys(s.Unmarked)) {
		gaps = append(gaps, launch.Suspects(host, s.Unmarked[host])...)
	}
	return gaps
}

// Found reports whether any node has met a process of a job that has one of these names.
func (s Stopped) Found(names []string) bool {
	return slices.ContainsFunc(s.Receipts, func(r job.Receipt) bool {
		stopped := func(p job.Stopped) bool { return slices.Contains(names, p.Job) }
		survived := func(p job.Survivor) bool { return slices.Contains(names, p.Job) }
		return slices.ContainsFunc(r.Stopped, stopped) || slices.ContainsFunc(r.Survivors, survived)
	})
}

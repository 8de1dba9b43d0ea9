package fleet

import (
	"context"
	"maps"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
)

// Plain ssh forwards no marker. So each node tells of its unmarked GPU holders, and the quench
// that has asked, which knows when the run began, judges them. An older node tells of none.

// Unmarked returns this node's, if another node's request may be the cancel of a run.
func (c *Client) Unmarked(ctx context.Context, request Request, launchers []job.Launcher) []job.Unmarked {
	if len(request.Cancel.Runs()) == 0 || request.From == c.Host.Place {
		return nil
	}
	caller, _ := sshEnds(c.Host.Getenv(sshVar))
	isCaller := func(client, _ string) bool { return client == caller }
	users := c.Host.UsersOfRuns(*request.Cancel)
	all := c.unmarked(ctx, users, launchers, isCaller)
	if len(all) > 0 && request.Cancel.RanksOnly {
		c.awaitOtherAnswer(request)
		// Even if there was nothing to wait for, that stop may have ended since the first look.
		all = c.unmarked(ctx, users, launchers, isCaller)
	}
	return append(all, c.markingShells(ctx, *request.Cancel)...)
}

// markingShells returns the shells that ssh has started for a command such as `setup; QUENCH_RUN=… train`,
// and the wrappers that have taken their place.
// One whose last command has just been stopped gets a moment to exit.
func (c *Client) markingShells(ctx context.Context, cancel job.CancelRequest) (all []job.Unmarked) {
	h, runs := c.Host, cancel.Runs()
	// A plan for ranks alone follows a stop. Before one, such shells would mostly end with their commands.
	if cancel.DryRun && !cancel.RanksOnly || len(runs) == 0 {
		return nil
	}
	snapshot, err := h.Processes.Scan(ctx, job.Interest{Text: []string{job.MarkerVar + "=", "@"}, Full: true})
	if err != nil {
		return nil // The cancel's own scans have failed too.
	}
	caller, _ := h.Caller(nil) // Without it, a script that runs this very cancel is named too.
	users, deadline := h.UsersOfRuns(cancel), time.Now().Add(exitTime)
	for _, p := range snapshot.Processes {
		id := attribute.Marking(p)
		if id == "" || slices.Contains(caller.Ancestors, p.ID) {
			continue
		}
		if runs.Match(id) && users.Take(p) && !h.Await(p.ID, time.Until(deadline)) {
			all = append(all, job.Unmarked{PID: p.PID, Comm: p.Comm, Marks: true})
		}
	}
	return all
}

// AddOwnUnmarked adds this node's to the answers of the others. A job's loop over its hosts may log in here too.
func (c *Client) AddOwnUnmarked(
	ctx context.Context, answers *Stopped, cancel job.CancelRequest, launchers []job.Launcher,
) {
	toItself := func(client, server string) bool { return client == server || net.ParseIP(client).IsLoopback() }
	own := c.unmarked(ctx, c.Host.UsersOfRuns(cancel), launchers, toItself)
	for i, holder := range own {
		own[i].Here = true
		own[i].Started = time.Now().Add(-holder.Age)
	}
	if answers.Unmarked == nil { // There was no other node to ask.
		answers.Unmarked = map[string][]job.Unmarked{}
	}
	answers.Unmarked[c.Host.Place.Host] = append(own, c.markingShells(ctx, cancel)...)
}

func (c *Client) unmarked(
	ctx context.Context, users job.Users, launchers []job.Launcher, isCaller func(client, server string) bool,
) (all []job.Unmarked) {
	h := c.Host
	if !h.Devices.Present() {
		return nil
	}
	snapshot, err := h.Processes.Scan(ctx, job.Interest{Holders: true, Full: true})
	if err != nil {
		return nil // The cancel's own scans have failed too.
	}
	for _, p := range snapshot.Processes {
		client, server := sshEnds(p.Env.Get(sshVar))
		fromCaller := client != "" && attribute.OfSSHCommand(p) && isCaller(client, server)
		// The command of that ssh may have put the rank in a tmux window.
		inWindow := fromCaller && attribute.Unmanaged(p, launchers) && !attribute.MarkedByItsCommand(p, c.read)
		mayBeRank := attribute.Unmarked(p, launchers) || inWindow
		if attribute.MayUseGPU(p) && users.Take(p) && p.PPID != h.Self.PID && mayBeRank {
			for _, first := range c.datedBy(p, fromCaller) {
				age := time.Since(h.Processes.Started(first.ID))
				all = append(all, job.Unmarked{
					PID: p.PID, Comm: p.Comm, User: h.OtherUser(p.UID), Age: age, FromCaller: fromCaller,
				})
			}
		}
	}
	return all
}

// datedBy returns the processes whose start may be when a run has started p. In a
// tmux window that is either, since a login may have opened the window or typed into an old one.
func (c *Client) datedBy(p *job.Process, fromCaller bool) []*job.Process {
	switch {
	case !fromCaller:
		return []*job.Process{p}
	case p.Terminal:
		return job.Union([]*job.Process{p}, []*job.Process{c.firstOfLogin(p)})
	}
	return []*job.Process{c.firstOfLogin(p)}
}

// firstOfLogin returns p's oldest ancestor in the same ssh session. A shell may start its rank long after the login.
func (c *Client) firstOfLogin(p *job.Process) *job.Process {
	// Where a parent cannot be read, a younger process stands for the login.
	parentOf := func(p *job.Process) *job.Process { return c.read(p.PPID) }
	first := p
	for above := range p.Ancestors(parentOf) {
		if above.Env.Get(sshVar) != p.Env.Get(sshVar) || attribute.SharedDaemon(above, nil) {
			break
		}
		first = above
	}
	return first
}

// read returns nil for a process that has died or cannot be read.
func (c *Client) read(pid int) *job.Process {
	p, _ := c.Host.Read(pid)
	return p
}

// sshVar has the client's address and port, and then the server's.
const sshVar = "SSH_CONNECTION"

func sshEnds(connection string) (client, server string) {
	if fields := strings.Fields(connection); len(fields) == 4 {
		return fields[0], fields[2]
	}
	return "", ""
}

// Suspects returns the gaps that the nodes' unmarked processes leave in the outcome of a cancel of these runs.
func (s Stopped) Suspects(launches ...judge.Launch) (gaps []job.Gap) {
	for _, host := range slices.Sorted(maps.Keys(s.Unmarked)) {
		for _, launch := range launches {
			launch.OverSSH = launch.OverSSH || s.OverSSH
			gaps = append(gaps, launch.Suspects(host, s.Unmarked[host])...)
		}
		gaps = append(gaps, judge.MarkingShells(host, s.Unmarked[host])...)
	}
	return gaps
}

// Unsaid returns those gaps that no node has reported already, as the keeper of a run may have.
func (s Stopped) Unsaid(gaps []job.Gap) []job.Gap {
	return slices.DeleteFunc(gaps, func(gap job.Gap) bool {
		saysIt := func(note string) bool { return strings.HasSuffix(note, gap.Text) }
		return slices.ContainsFunc(s.Receipts, func(r job.Receipt) bool {
			return r.Outcome != job.Gone && slices.ContainsFunc(r.Notes, saysIt)
		})
	})
}

// Found reports whether any node has met a process of a job that has one of these names.
func (s Stopped) Found(names []string) bool {
	return slices.ContainsFunc(s.Receipts, func(r job.Receipt) bool {
		stopped := func(p job.Stopped) bool { return slices.Contains(names, p.Job) }
		survived := func(p job.Survivor) bool { return slices.Contains(names, p.Job) }
		return slices.ContainsFunc(r.Stopped, stopped) || slices.ContainsFunc(r.Survivors, survived)
	})
}

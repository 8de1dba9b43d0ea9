package attribute

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/pattern"
)

// A suspect is a holder of a job's GPU that may be the job's, though no mark says so. It is named, and never stopped.

// Unmarked reports whether no run, scheduler, container, terminal or shared daemon lays a claim to p.
func Unmarked(p *job.Process, launchers []job.Launcher) bool {
	return Unmanaged(p, launchers) && !p.Terminal
}

// Unmanaged is Unmarked for a process that may have a terminal.
func Unmanaged(p *job.Process, launchers []job.Launcher) bool {
	inJob := slices.ContainsFunc(launchers, func(l job.Launcher) bool { return p.Env.Get(l.Variable) != "" })
	// A tmux server gives the marker of the run that has started it to the windows of all later ones.
	inWindow := p.Terminal && len(job.WindowOf(p.Env)) > 0
	inRun := p.Tag.OfRun() || p.Marker() != "" && !inWindow
	return !inJob && !inRun && p.Container.ID == "" && !SharedDaemon(p, nil) && !startedBySystemd(p)
}

// MarkedByItsCommand reports whether a process in a window has a marker that it cannot have had from the window's server.
func MarkedByItsCommand(p *job.Process, read func(pid int) *job.Process) bool {
	servers := job.WindowOf(p.Env)
	mayHaveGivenIt := func(pid int) bool {
		server := read(pid)
		return server == nil || server.Env == "" || server.Start > p.Start || server.Marker() == p.Marker()
	}
	return p.Marker() != "" && len(servers) > 0 && !slices.ContainsFunc(servers, mayHaveGivenIt)
}

// markerAssignment finds the word that gives a run's marker to a command.
var markerAssignment = pattern.Lazy(`\b` + job.MarkerVar + `=['"]?([\w.@-]+)`)

// markerArgument is a run's whole id, as a script may be given it.
var markerArgument = pattern.Lazy(`^[\w.-]+@[0-9a-f]{12}$`)

// mayRunMore reports whether p may yet start a command that is written in its own, as a shell, flock or xargs may.
func mayRunMore(p *job.Process) bool {
	runsElsewhere := p.Runs("ssh") || p.Runs("pdsh")
	return p.IsShell() || !runsElsewhere && !looker(p.Program()) && !SharedDaemon(p, nil)
}

// Marking returns the run whose marker such a process has in its command line and not among its own variables, or "".
func Marking(p *job.Process) job.RunID {
	if !mayRunMore(p) || p.Tag.OfRun() {
		return ""
	}
	var id job.RunID
	if words := markerAssignment().FindStringSubmatch(p.Command()); words != nil {
		id = job.RunID(words[1])
	} else if i := slices.IndexFunc(p.Args, markerArgument().MatchString); i >= 0 && p.IsShell() && OfSSHCommand(p) {
		id = job.RunID(p.Args[i])
	}
	if !id.Valid() || id == p.Marker() {
		return ""
	}
	return id
}

// OfSSHCommand reports whether p has come from an ssh that was given a command, and no terminal.
func OfSSHCommand(p *job.Process) bool {
	return p.Env.Get("SSH_CONNECTION") != "" && p.Env.Get("SSH_TTY") == ""
}

// Ownerless reports whether p and all above it are unmarked, up to one that has lost its parent.
// An sshd that its user runs does not count as a login, since a job may have started it for an editor.
func Ownerless(p *job.Process, launchers []job.Launcher, parentOf func(*job.Process) *job.Process) bool {
	hasTerminal := false
	for uid := p.UID; p != nil && p.UID == uid; {
		switch {
		case uid != 0 && strings.HasPrefix(p.Comm, "sshd") && p.Container.ID == "":
			hasTerminal = false
		case Unmanaged(p, launchers):
			hasTerminal = hasTerminal || p.Terminal
		default:
			return false
		}
		parent := parentOf(p)
		if Reparented(p, parent) {
			return !hasTerminal
		}
		p = parent
	}
	return false
}

// SparedHolder returns the gap that a process leaves in its job's outcome, if it was spared and keeps a GPU.
func SparedHolder(p job.Exempt) (gap job.Gap, holds bool) {
	if !MayUseGPU(p.Process) || p.Why != job.Shared && p.Why != job.OfCaller {
		return job.Gap{}, false
	}
	const text = "was spared, and holds %s; to stop it: quench cancel --pid %d"
	return job.HolderSpared.About(p.Process, fmt.Sprintf(text, p.Holds[0].Node, p.PID)), true
}

// MayHideGPU reports whether only the driver can say if a process beneath a spared daemon keeps a GPU.
func MayHideGPU(p job.Exempt) bool {
	return p.Opaque && p.Why == job.Shared && !SharedDaemon(p.Process, nil) && !OpensGPUsIdly(p.Process)
}

// ListedHolder is SparedHolder for such a process. A driver that has failed cannot say that it has no GPU.
func ListedHolder(p job.Exempt, reading job.Reading) (gap job.Gap, holds bool) {
	for _, d := range reading.Devices {
		if slices.ContainsFunc(d.Clients, func(c job.Client) bool { return c.Holder == p.ID && c.InUse() }) {
			const text = "was spared, and is listed on GPU %d; to stop it: quench cancel --pid %d"
			return job.HolderSpared.About(p.Process, fmt.Sprintf(text, d.Index, p.PID)), true
		}
	}
	if len(reading.Errors) > 0 {
		text := fmt.Sprintf("was spared, and may hold a GPU; the driver could not say: %v", reading.Errors[0])
		return job.NotAsked.About(p.Process, text), true
	}
	return job.Gap{}, false
}

// Suspicion is what is known when an ownerless holder is set against a job that has ended.
type Suspicion struct {
	Holder  *job.Process
	Started time.Time
	Devices []job.Occupancy
	// Live are the other jobs on the machine.
	Live []job.Stint
	// By is the user who is asking.
	By int
}

// Of returns the gap that the holder leaves in the outcome of a job, if it does.
func (s Suspicion) Of(name string, ended job.Stint) (job.Gap, bool) {
	for _, device := range s.devicesOf(ended) {
		mayOwnIt := func(live job.Stint) bool {
			// Where the scheduler hands out GPUs, a job that shows none has been given none.
			hasNone := ended.Given && len(live.Views) == 0
			isIt := func(d job.Occupancy) bool { return d.Index == device.Index }
			return !hasNone && slices.ContainsFunc(s.devicesOf(live), isIt)
		}
		if !slices.ContainsFunc(s.Live, mayOwnIt) {
			const text = "holds GPU %d, started during %s and has no owner, but no mark ties it to that job; " +
				"to stop it: %s"
			command := fmt.Sprint("quench cancel --pid ", s.Holder.PID)
			if s.By != 0 && s.By != s.Holder.UID {
				command = "sudo " + command + ", if it is yours"
			}
			return job.HolderSpared.About(s.Holder, fmt.Sprintf(text, device.Index, name, command)), true
		}
	}
	return job.Gap{}, false
}

// devicesOf returns those of a job's devices that the holder is on, if it could be of that job.
func (s Suspicion) devicesOf(stint job.Stint) (held []job.Occupancy) {
	if !stint.Covers(s.Holder.UID, s.Started) {
		return nil
	}
	opened := func(h job.Holder) bool { return h.ID == s.Holder.ID && h.Works() }
	uses := func(h job.Holder) bool { return opened(h) && (h.Proven || h.Listed) }
	// A program opens every GPU, so an open one counts only if the driver does not say which it uses.
	onIt := opened
	if slices.ContainsFunc(s.Devices, func(d job.Occupancy) bool { return slices.ContainsFunc(d.Holders, uses) }) {
		onIt = uses
	}
	views := stint.Views
	if len(views) == 0 {
		views = []job.Environ{stint.Env}
	}
	for _, view := range views {
		for _, device := range Visible(s.Devices, view.Lookup) {
			if slices.ContainsFunc(device.Holders, onIt) {
				held = append(held, device)
			}
		}
	}
	return held
}

// OwnTerminals reports whether all daemons that a job has left are its terminal multiplexers and
// agents. Those serve one user, so that they are the job's own if that user has nothing else here.
func OwnTerminals(spared []job.Exempt, daemons []string) (servers []int, only bool) {
	personal := func(p *job.Process) bool {
		return multiplexer(p) || p.Program() == "ssh-agent" || p.Program() == "gpg-agent"
	}
	for _, p := range spared {
		switch {
		case p.Why != job.Shared || !SharedDaemon(p.Process, daemons):
		case personal(p.Process) && !slices.ContainsFunc(daemons, p.Runs):
			servers = append(servers, p.PID)
		default:
			return nil, false
		}
	}
	return servers, len(servers) > 0
}

// ThroughSudo reports whether an ownerless process may have left a run by way of sudo, which resets the tag and
// the environment. It keeps the cgroup, and tells who has called it in a variable that only some may read.
func ThroughSudo(p *job.Process, run job.Run) bool {
	if run.Scope != "" && job.ScopeOf(p.Cgroups) != run.Scope {
		return false
	}
	if caller, told := p.Env.Lookup("SUDO_UID"); told {
		return caller == strconv.Itoa(run.UID)
	}
	// Outside a login session, all users may share the one cgroup.
	return p.UID != run.UID && (run.Scope.OfSession() || run.Scope != "" && p.UID == 0 && p.Env == "")
}

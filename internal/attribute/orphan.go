package attribute

import (
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/quench-run/quench/internal/job"
)

// An orphan is a worker whose launcher is provably dead, or a process that keeps a dead PID's memory.
// Having lost its parent is no evidence by itself: so has every job that was started with nohup.

// orphaning is the evidence that the root of a job is an orphan. The zero value is none.
type orphaning struct {
	why string
	// parent is the same for the workers of one dead parent.
	parent string
	keeps  []job.Share
}

// MayBeOrphan reports whether it is worth asking a driver about p, in a snapshot of the holders.
func MayBeOrphan(p *job.Process, snapshot *job.Snapshot) bool {
	if parent := snapshot.Parent(p); parent != nil && len(parent.Holds) > 0 {
		return false
	}
	return p.Forked || table(launchers()).workerOf(p) != nil || p.PPID == 1 && p.SID != p.PID
}

// orphaned judges the root of a job. roots are those of all jobs.
func (k Kin) orphaned(p *job.Process, roots []*job.Process) (o orphaning) {
	suspended := slices.ContainsFunc(k.Snapshot.Beneath([]*job.Process{p}).Processes, (*job.Process).Suspended)
	if k.Incomplete || suspended || startedBySystemd(p) || SharedDaemon(p, nil) {
		return o
	}
	l := k.table.workerOf(p)
	if l != nil && l.pidVariable != "" && !p.Forked {
		return k.byNamedLauncher(l, p)
	}
	if !k.reparented(p) {
		return o
	}
	o.keeps = k.keptBy(p)
	unsure := len(o.keeps) > 0 && k.mayBeAnothersFork(p, roots)
	if unsure {
		o.keeps = nil
	}
	switch {
	case l != nil && l.variables != nil && l.pidVariable == "" && k.lostLauncher(l, p, roots):
		o.why = "a worker whose " + l.name + " is dead"
		o.parent = l.launchOf(p)
		if l.same == nil {
			o.parent = fmt.Sprint(p.ID)
		}
	case len(o.keeps) > 0:
		o.why = fmt.Sprintf("keeps the GPU memory of pid %d, which is dead", o.keeps[0].PID)
		o.parent = fmt.Sprint("pid ", o.keeps[0].PID)
	case unsure:
		o.why = "keeps the GPU memory of one of several dead PIDs"
		o.parent = fmt.Sprint(p.Args, " in group ", p.PGID)
	case l != nil && l.variables == nil:
		o.why = "a worker of " + l.name + " whose parent is dead"
		o.parent = fmt.Sprint(l.name, " in group ", p.PGID)
	case k.forkedWorker(p, roots):
		o.why = "a forked worker whose parent is dead"
		o.parent = fmt.Sprint(p.Args, " in group ", p.PGID)
	}
	return o
}

// reparented reports whether p's parent is known not to be the one that started it.
func (k Kin) reparented(p *job.Process) bool {
	parent := k.Snapshot.Parent(p)
	if parent == nil {
		return p.PPID == 1 // hidepid hides it.
	}
	// A child begins in its parent's session, and can leave that only for one of its own.
	// A parent that leads a session may have made that later, so then its program must differ too.
	// A name alone does not show that, since PyTorch renames its workers.
	ofAnotherProgram := p.Forked && parent.Comm != p.Comm && !forkOf(parent, p)
	if p.SID != p.PID && p.SID != parent.SID && (parent.SID != parent.PID || ofAnotherProgram) {
		return true
	}
	if IsInit(parent) {
		return true
	}
	// The first process of a container may well be the launcher itself, under any title.
	launches := isPython(parent) || k.table.run(parent) != nil || k.table.workerOf(parent) != nil || forkOf(parent, p)
	onlyWaits := parent.IsShell() || slices.Contains([]string{"init", "sleep", "tail"}, parent.Comm)
	return (parent.PID == 1 || parent.InnerPID == 1) && !launches && (onlyWaits || parent.PGID != p.PGID)
}

// IsInit reports whether p is a program whose work is to adopt orphans.
func IsInit(p *job.Process) bool { return p.Comm == "systemd" || isContainersInit(p) }

// isContainersInit reports whether p is an init that starts one program, and ends with it.
func isContainersInit(p *job.Process) bool {
	inits := []string{"tini", "dumb-init", "docker-init", "podman-init", "catatonit"}
	return slices.Contains(inits, p.Comm) || strings.HasPrefix(p.Comm, "tini-")
}

// byNamedLauncher judges a worker whose environment has its launcher's PID.
func (k Kin) byNamedLauncher(l *launcher, p *job.Process) (o orphaning) {
	pid, err := strconv.Atoi(p.Env.Get(l.pidVariable))
	// Under a live parent, such as sshd, the number may be from another machine or container.
	if err != nil || pid <= 0 || pid == p.PPID || !k.reparented(p) {
		return o
	}
	// A wrapper between the two has the variable too, and is the one whose parent counts.
	if parent := k.Snapshot.Parent(p); parent != nil && parent.Env.Get(l.pidVariable) == p.Env.Get(l.pidVariable) {
		return o
	}
	// From outside its container, the number means nothing.
	if id, liveness := k.Identify(pid); p.InnerPID != 0 || liveness == job.Dead || id.Start > p.Start {
		o.why = fmt.Sprintf("a kernel whose %s server, pid %d, is dead", l.name, pid)
		o.parent = fmt.Sprint(p.ID)
	}
	return o
}

// lostLauncher judges a process that has only a worker's variables. So has whatever a worker sends off on its own.
func (k Kin) lostLauncher(l *launcher, p *job.Process, roots []*job.Process) bool {
	_, numbered := job.FlagValue(p.Args, "--local_rank")
	byNohup := p.Ignores(job.Signal(syscall.SIGHUP)) && !numbered
	bySetsid := p.SID == p.PID && !l.detaches
	if l.unbuffered && !startedAsRank(p) || byNohup || bySetsid || k.table.run(p) != nil {
		return false
	}
	sameLaunch := func(other *job.Process) bool { return l.marks(other) && l.launchOf(other) == l.launchOf(p) }
	return !slices.ContainsFunc(roots, func(root *job.Process) bool {
		switch parent := k.Snapshot.Parent(root); {
		case root.UID != p.UID || root.Start > p.Start:
			return false
		// A launcher that goes by another name is no root, and each of its ranks is one.
		case sameLaunch(root):
			return parent != nil && !k.reparented(root) && !sameLaunch(parent)
		}
		return slices.ContainsFunc(k.Snapshot.Beneath([]*job.Process{root}).Processes, sameLaunch)
	})
}

// startedAsRank reports whether p was started as launchers do it: with their own interpreter, by its path, and -u.
func startedAsRank(p *job.Process) bool {
	byPath := isPython(p) && (path.IsAbs(p.Args[0]) || p.Args[0] == p.Env.Get("PYTHON_EXEC"))
	return byPath && len(p.Args) > 1 && p.Args[1] == "-u"
}

// forkedWorker reports whether p was forked to work for its parent. A program that puts itself
// in the background leaves one such process, and none of multiprocessing's pipes.
func (k Kin) forkedWorker(p *job.Process, roots []*job.Process) bool {
	twin := func(other *job.Process) bool {
		return other != p && other.UID == p.UID && other.PGID == p.PGID && other.PPID == p.PPID &&
			other.Forked && slices.Equal(other.Args, p.Args)
	}
	// Twins that have no memory of their own have only inherited the device.
	inheritedGPU := !k.uses(p) && slices.ContainsFunc(roots, twin)
	// The pipes of one that has children may lead to those.
	ofPool := p.PoolWorker && isPython(p) && len(k.Snapshot.Children(p)) == 0
	return p.Forked && p.SID != p.PID && !p.IsShell() && (ofPool || inheritedGPU)
}

// keptBy returns the driver's rows for the dead parent whose descriptors p has inherited.
func (k Kin) keptBy(p *job.Process) (keeps []job.Share) {
	parent := k.likeliestParent(p)
	for _, o := range k.Devices {
		for _, ghost := range o.Ghosts() {
			if ghost.PID == parent {
				keeps = append(keeps, job.Share{Device: o.Key(), PID: parent, Bytes: ghost.Bytes})
			}
		}
	}
	return keeps
}

// likeliestParent returns the latest of p's dead parents, or 0 if it has none.
func (k Kin) likeliestParent(p *job.Process) int { return slices.Max(append(k.deadParents(p), 0)) }

// deadParents returns the dead PIDs on p's devices that it may have inherited those from.
func (k Kin) deadParents(p *job.Process) (pids []int) {
	// One with memory of its own has opened the driver by itself.
	if p.SID == p.PID || k.uses(p) {
		return nil
	}
	for _, o := range k.Devices {
		inherited := func(h job.Holder) bool { return h.Process == p && !h.Listed }
		for _, ghost := range o.Ghosts() {
			if slices.ContainsFunc(o.Holders, inherited) && k.mayBeParent(ghost.PID, p) {
				pids = job.Union(pids, []int{ghost.PID})
			}
		}
	}
	return pids
}

// mayBeAnothersFork reports whether the order of PIDs leaves open which of several dead parents is p's. It does if
// that would leave one of them with nobody to keep its memory, or make siblings of forks that were started differently.
func (k Kin) mayBeAnothersFork(p *job.Process, roots []*job.Process) bool {
	parents := k.deadParents(p)
	if len(parents) < 2 {
		return false
	}
	heirs := map[int][]*job.Process{}
	for _, root := range roots {
		if root.UID == p.UID {
			parent := k.likeliestParent(root)
			heirs[parent] = append(heirs[parent], root)
		}
	}
	unlike := func(other *job.Process) bool { return other.Env != p.Env || !slices.Equal(other.Args, p.Args) }
	childless := func(pid int) bool { return len(heirs[pid]) == 0 }
	return slices.ContainsFunc(parents, childless) || slices.ContainsFunc(heirs[slices.Max(parents)], unlike)
}

// mayBeParent reports whether pid is dead, and was in p's process group before p was. The
// driver's PID may be the host's, so it is not enough that no process here has that number.
func (k Kin) mayBeParent(pid int, p *job.Process) bool {
	if _, liveness := k.Identify(pid); liveness != job.Dead {
		return false
	}
	led := pid == p.PGID || pid == p.SID
	if !p.Forked { // It may have opened the device by itself.
		return led && !p.Ignores(job.Signal(syscall.SIGHUP))
	}
	ledAnother := func(other *job.Process) bool { return other.PGID == pid }
	if k.otherScriptBetween(pid, p) || !led && slices.ContainsFunc(k.Snapshot.Processes, ledAnother) {
		return false
	}
	// PIDs are handed out in order. Where they have wrapped around, only the driver's being ours is left to go by.
	wrapped := p.PID < p.PGID && k.OurPIDs && (pid > p.PGID || pid < p.PID)
	return led || p.PGID < pid && pid < p.PID || wrapped
}

// otherScriptBetween reports whether pid was followed in p's group by a fork of another script than p's.
func (k Kin) otherScriptBetween(pid int, p *job.Process) bool {
	return slices.ContainsFunc(k.Snapshot.Processes, func(other *job.Process) bool {
		between := other.PGID == p.PGID && other.PPID == p.PPID && pid < other.PID && other.PID < p.PID
		return between && other.Forked && !other.IsShell() && other.Script() != "" && p.Script() != "" &&
			other.Script() != p.Script()
	})
}

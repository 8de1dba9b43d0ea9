package attribute

import (
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// Kin is what it takes to tell whose a holder of a GPU is.
type Kin struct {
	// Snapshot has every holder, with its ancestors.
	Snapshot *job.Snapshot
	Devices  []job.Occupancy
	// OurPIDs is as in job.Reading.
	OurPIDs bool
	// Incomplete means that a read has failed, so that a live parent may be missing from the snapshot.
	Incomplete bool
	// Identify tells of the PIDs that drivers and variables name, which the snapshot need not have.
	Identify func(pid int) (job.ID, job.Liveness)

	table table
}

// Family is the job of some holders that nothing is known to own.
type Family struct {
	// Roots are its topmost processes. Only the workers of a dead parent are several.
	Roots []*job.Process
	Name  string
	// Orphan is the evidence that it is one, or "".
	Orphan string
	// Keeps are the rows of dead PIDs that its memory is listed in, and Heirs the roots that keep those.
	Keeps []job.Share
	Heirs []job.Heir
	// SentOff are the jobs that it has started in sessions of their own.
	SentOff []job.ID
	// Starter, if set, says which live parent may start it again, and how to stop that.
	Starter string
}

// Families sorts these holders into jobs. No job has processes of two users.
func (k Kin) Families(holders []job.Holder) (families []Family) {
	k.table = launchers()
	var roots, first []*job.Process
	for _, h := range holders {
		if root := k.rootOf(h.Process); !slices.Contains(roots, root) {
			roots = append(roots, root)
			first = append(first, h.Process)
		}
	}
	var parents []string
	for i, root := range roots {
		w := k.orphaned(root, roots)
		parent := fmt.Sprint(root.UID, " ", w.parent)
		at := slices.Index(parents, parent)
		if w.why == "" || at < 0 {
			at = len(families)
			parents = append(parents, parent)
			families = append(families, Family{Name: nameOf(root, first[i]), Orphan: w.why, Starter: k.starter(root)})
		}
		f := &families[at]
		f.Roots = append(f.Roots, root)
		for _, p := range k.Snapshot.Beneath([]*job.Process{root}).Processes {
			if p != root && k.sentOff(p) {
				f.SentOff = append(f.SentOff, p.ID)
			}
		}
		f.Keeps = job.Union(f.Keeps, w.keeps)
		if len(w.keeps) > 0 {
			f.Heirs = append(f.Heirs, job.Heir{ID: root.ID, Of: w.keeps[0].PID})
		}
	}
	return families
}

// rootOf returns the topmost process of p's job.
func (k Kin) rootOf(p *job.Process) *job.Process {
	for {
		parent := k.parentInJob(p)
		switch launcher := k.launcherAbove(p); {
		case launcher != nil:
			p = launcher
		case parent != nil && (k.holdAlike(parent, p) || forkOf(parent, p) || k.spawnedBy(parent, p)):
			p = parent
		default:
			return p
		}
	}
}

// parentInJob returns p's parent, unless that cannot be of one job with it.
func (k Kin) parentInJob(p *job.Process) *job.Process {
	parent := k.Snapshot.Parent(p)
	if parent == nil || parent.PID == 1 || parent.UID != p.UID || parent.Tag.Keeper() || k.reparented(p) {
		return nil
	}
	if l := k.table.run(parent); l != nil && l.restarts != "" || SharedDaemon(parent, nil) || interactive(parent) {
		return nil
	}
	if k.sentOff(p) {
		return nil
	}
	return parent
}

// sentOff reports whether a rank or a kernel has started p as a job of its own: in a new session, and using a GPU.
func (k Kin) sentOff(p *job.Process) bool {
	parent := k.Snapshot.Parent(p)
	if parent == nil || p.SID != p.PID || p.Forked || k.table.run(parent) != nil {
		return false
	}
	// A rank's own workers have its variables too.
	ofRank := slices.ContainsFunc(k.table, func(l launcher) bool { return l.variables != nil && l.marks(parent) })
	own := k.table.workerOf(p)
	return ofRank && (own == nil || own.text == "") && k.uses(p)
}

// launcherAbove returns the launcher that runs p, directly or through wrappers and scripts.
func (k Kin) launcherAbove(p *job.Process) *job.Process {
	for p = k.parentInJob(p); p != nil; p = k.parentInJob(p) {
		if k.table.run(p) != nil {
			return p
		}
	}
	return nil
}

// holdAlike reports whether a parent holds some device as surely as its child does. One that
// has merely opened the driver does not make one job of all the children that use it.
func (k Kin) holdAlike(parent, child *job.Process) bool {
	childUses := k.uses(child)
	return slices.ContainsFunc(k.Devices, func(o job.Occupancy) bool {
		holds := func(p *job.Process) bool {
			return slices.ContainsFunc(o.Holders, func(h job.Holder) bool {
				return h.Process == p && h.Works() && (h.Proven || !childUses)
			})
		}
		return holds(parent) && holds(child)
	})
}

// uses reports whether p, or a process beneath it, provably uses a device.
func (k Kin) uses(p *job.Process) bool {
	beneath := k.Snapshot.Beneath([]*job.Process{p})
	return slices.ContainsFunc(k.Devices, func(o job.Occupancy) bool {
		return slices.ContainsFunc(o.Holders, func(h job.Holder) bool { return h.Proven && beneath.Has(h.ID) })
	})
}

// forkOf reports whether child is a copy of its parent. A shell's copies are its other commands.
func forkOf(parent, child *job.Process) bool {
	return child.Forked && !child.IsShell() && len(child.Args) > 0 && slices.Equal(parent.Args, child.Args)
}

// spawnedBy reports whether child is a worker that its parent has started through a library.
func (k Kin) spawnedBy(parent, child *job.Process) bool {
	l := k.table.workerOf(child)
	python := isPython(parent) || parent.Comm == child.Comm
	return l != nil && l.restarts == "" && (l.marks(parent) || l.variables == nil && python) || nextRankOf(parent, child)
}

// nextRankOf reports whether a program has started itself again as another rank, as Lightning's first rank does.
// That one sets its own variables only after it has started, and so hands a rank of 0 to all else that it starts.
func nextRankOf(parent, child *job.Process) bool {
	has := func(key string) bool { return child.Env.Get(key) != "" }
	isRank := has("NODE_RANK") && has("WORLD_SIZE") && has("MASTER_PORT") && child.SID != child.PID
	isNext := !slices.Contains([]string{"", "0", parent.Env.Get("LOCAL_RANK")}, child.Env.Get("LOCAL_RANK"))
	script := func(p *job.Process) string { return path.Base(strings.TrimSuffix(p.Script(), ".__main__")) }
	return isRank && isNext && isPython(child) && child.Script() != "" && script(child) == script(parent)
}

// interactive reports whether p is a shell that somebody types in.
func interactive(p *job.Process) bool {
	isCommand := func(arg string) bool { return !strings.HasPrefix(arg, "-") }
	// An editor's terminal has its shell read a file of its own first.
	_, readsFile := job.FlagValue(p.Args, "--init-file")
	return p.IsShell() && len(p.Args) > 0 && (readsFile || !slices.ContainsFunc(p.Args[1:], isCommand))
}

// starter names the live parent that may start a job again, or returns "".
func (k Kin) starter(root *job.Process) string {
	p := root
	parent := k.Snapshot.Parent(p)
	for parent != nil && passesThrough(parent) && !goesOnAfter(parent, p) {
		p = parent
		parent = k.Snapshot.Parent(p)
	}
	if unit := unitOf(p); unit != "" && parent != nil && parent.Comm == "systemd" {
		command := "sudo systemctl stop "
		if parent.PID != 1 {
			command = "systemctl --user stop "
		}
		return "systemd may start it again; to stop its unit: " + command + job.ShellQuote(unit)
	}
	if p.Container.ID != "" { // Its engine says whether it is started again.
		return ""
	}
	if parent == nil || k.reparented(p) || interactive(parent) || SharedDaemon(parent, nil) || parent.Tag.Keeper() {
		return ""
	}
	how := "may start it again"
	if passesThrough(parent) {
		how = "has more to run"
	}
	if l := k.table.run(parent); l != nil && l.restarts != "" {
		how = l.restarts
	} else if parent.UID != root.UID {
		return "" // It is a scheduler's or a login's daemon.
	}
	text := fmt.Sprintf("its parent, pid %d (%.80s), lives and %s", parent.PID, job.Redact(parent.Command()), how)
	if parent.PID == 1 {
		return text
	}
	return fmt.Sprintf("%s; to stop that too: quench cancel --pid %d", text, parent.PID)
}

// passesThrough reports whether p runs no command twice.
func passesThrough(p *job.Process) bool {
	if command := ShellText(p); command != "" {
		loops := func(word string) bool { return word == "do" }
		return !slices.ContainsFunc(strings.Fields(strings.ReplaceAll(command, ";", " ")), loops)
	}
	return slices.ContainsFunc([]string{"timeout", "time", "setsid", "sudo", "su", "uv", "conda", "srun"}, p.Runs)
}

// goesOnAfter reports whether a shell's text has more work after the command that its child runs.
func goesOnAfter(shell, child *job.Process) bool {
	commands := strict.commandsIn(command{words: shell.Args}, 0)
	runs := strict.commandsIn(command{words: child.Args}, 0)
	at := slices.IndexFunc(commands, func(c command) bool { return len(runs) == 1 && slices.Equal(c.words, runs[0].words) })
	return at >= 0 && slices.ContainsFunc(commands[at+1:], func(c command) bool { return !chore(c) && c.program() != commentSign })
}

// unitOf returns the systemd service whose main process p is, or "".
func unitOf(p *job.Process) string {
	if !startedBySystemd(p) {
		return ""
	}
	for line := range strings.Lines(p.Cgroups) {
		if unit := strings.TrimSpace(line[strings.LastIndexByte(line, '/')+1:]); strings.HasSuffix(unit, ".service") {
			return unit
		}
	}
	return ""
}

// startedBySystemd goes by variables that all of a service inherits. Since version 248, one of them has the PID.
func startedBySystemd(p *job.Process) bool {
	pid := p.Env.Get("SYSTEMD_EXEC_PID")
	return p.Env.Get("INVOCATION_ID") != "" && p.SID == p.PID && (pid == "" || pid == fmt.Sprint(p.PID))
}

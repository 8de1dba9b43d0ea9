package condor

import (
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/authority"
	"github.com/quench-run/quench/internal/job"
)

// This file recognises the processes that have shed their variables and lost their parents.

const (
	// cgroupPrefix starts the name of a slot's cgroup, as in condor_var_lib_condor_execute_slot1_1@node.
	cgroupPrefix = "/condor_"
	deleted      = " (deleted)"
)

// slotCgroup returns the slot in whose cgroup p runs, such as slot1_1, or "".
func slotCgroup(p *job.Process) string {
	for line := range strings.Lines(p.Cgroups) {
		_, below, _ := strings.Cut(strings.TrimSpace(line), cgroupPrefix)
		folder, _, _ := strings.Cut(below, "/")
		folder, _, onHost := strings.Cut(folder, "@")
		if i := strings.LastIndex(folder, "_slot"); i >= 0 && onHost && job.CheckName(folder[i+1:]) == nil {
			return folder[i+1:]
		}
	}
	return ""
}

// starterByPath returns the starter in whose scratch folder a path lies, or 0. execute is where those folders are.
func starterByPath(file, execute string) int {
	above, rest, _ := strings.Cut(strings.TrimSuffix(file, deleted), folderPrefix)
	pid, below, _ := strings.Cut(rest, "/")
	// The source of a mount is given from the top of its own file system.
	mounted := execute != "" && strings.HasSuffix(execute, above) && (below == "tmp" || below == "var/tmp")
	if execute != "" && above == path.Clean(execute) || mounted || strings.HasSuffix(above, "/condor/execute") {
		return number(pid)
	}
	return 0
}

// byFolder goes by p's mounts, working folder and output, which keep the scratch folder's name after its removal.
func (r *pass) byFolder(p *job.Process) {
	paths := slices.Concat(p.Folders, []string{p.Stdout, p.Stderr})
	paths = slices.DeleteFunc(paths, func(file string) bool { return !strings.Contains(file, folderPrefix) })
	parent := func(p *job.Process) *job.Process { return authority.ParentOf(p, r.snapshot, r.machine) }
	if len(paths) == 0 || !(attribute.Marks{Traits: r.Traits(), Parent: parent}).Adrift(p) {
		return
	}
	if slices.ContainsFunc(r.snapshot.Processes, r.sharesOutputWithAnothersJob(p)) {
		return
	}
	var starters []int
	scratch := ""
	for _, file := range paths {
		if starter := starterByPath(file, r.executeFolder()); starter != 0 {
			starters = job.Union(starters, []int{starter})
			scratch = r.scratchOfStarter(starter, file)
		}
	}
	if len(starters) != 1 {
		return
	}
	scope, known := r.scopeOfStarter(starters[0], p)
	if !known {
		scope = r.ownScope(strconv.Itoa(starters[0])+" "+scratch, p)
	}
	s := r.place(p, scope, starters[0], job.ByFolder)
	if s.scratch == "" {
		s.scratch = scratch
	}
	// A folder of the same name may be a later job's.
	wasDeleted := func(file string) bool { return strings.HasSuffix(file, deleted) }
	if !r.read[s] && !slices.ContainsFunc(paths, wasDeleted) {
		r.read[s] = true
		r.readAd(p, s)
	}
}

// sharesOutputWithAnothersJob tells a job that was submitted from a scratch folder, and has inherited only that.
func (r *pass) sharesOutputWithAnothersJob(p *job.Process) func(*job.Process) bool {
	return func(other *job.Process) bool {
		shares := slices.ContainsFunc(other.OpenFiles[:], func(file int) bool {
			return file != 0 && slices.Contains(p.OpenFiles[:], file)
		})
		return shares && authority.InAnothersJob(other, Kind, r.machine)
	}
}

// scratchOfStarter returns the whole path of the scratch folder that file lies in.
func (r *pass) scratchOfStarter(starter int, file string) string {
	above, _, _ := strings.Cut(file, folderPrefix)
	if execute := r.executeFolder(); execute != "" && strings.HasSuffix(execute, above) {
		above = path.Clean(execute)
	}
	return above + folderPrefix + strconv.Itoa(starter)
}

// byHistory places a process that has been given the labels of a Stint.
func (r *pass) byHistory(p *job.Process) {
	global := p.Env.Get(wrapperVar)
	if p.Env.Get(scratchVar) != unknownScratch || global == "" {
		return
	}
	scope := r.ownScope(historyScope(global), p)
	for known, s := range r.slots {
		if s.globalID == global && s.speaksFor(p) && s.starter != 0 {
			scope = known
		}
	}
	r.place(p, scope, 0, job.ByMarker).setGlobalID(global)
}

// historyScope is the scope of what byHistory has placed, if no starter of that job is known.
func historyScope(globalID string) string { return "0 " + globalID }

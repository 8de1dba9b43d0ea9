package proc

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// Inspect looks closely at a process, or a zombie, and every thread of it.
func (t *Table) Inspect(pid int) (job.Inspection, bool) {
	// Reading a stack takes a lock that a stuck exec may hold.
	inspections, stuck := each(t, []int{pid}, func(r *reader, pid int) *job.Inspection { return r.inspect(pid, true) })
	if len(stuck) > 0 {
		inspections, _ = each(t, stuck, func(r *reader, pid int) *job.Inspection { return r.inspect(pid, false) })
	}
	if inspections[0] == nil {
		return job.Inspection{}, false
	}
	return *inspections[0], true
}

// Suspended reports whether a signal or a debugger has stopped a process.
func (t *Table) Suspended(id job.ID) bool {
	r := t.reader()
	defer r.release()
	s, ok := r.stat(id.PID)
	return ok && s.start == id.Start && (s.state == 'T' || s.state == 't')
}

// dying is as in job.Process. Any fatal signal leaves KILL pending for each thread that has yet to act on it.
func (r *reader) dying(pid int, leader stat) bool {
	if !leader.alive() || leader.flags&flagKernel != 0 {
		return false
	}
	if leader.state != 'Z' {
		return leader.exiting() || job.Kill.In(leader.pending)
	}
	// A main thread may also have exited by itself, and left the others at work.
	line, _ := r.whole(r.liveThread(pid) + "stat")
	other, ok := parseStat(line)
	if !ok || !other.exiting() && !job.Kill.In(other.pending) {
		return false
	}
	i := r.inspect(pid, false)
	return i != nil && i.Doomed()
}

func mask(status []byte, key string) uint64 {
	n, _ := strconv.ParseUint(string(field(status, key)), 16, 64)
	return n
}

func (r *reader) inspect(pid int, stacks bool) *job.Inspection {
	s, ok := r.stat(pid)
	if !ok {
		return nil
	}
	id := job.ID{PID: pid, Start: s.start}
	i := &job.Inspection{ID: id, PPID: s.ppid, Comm: string(s.comm), Defunct: s.state == 'Z'}
	status, _ := r.whole(at(pid, "status"))
	i.UID, _ = parseOwner(status)
	i.Ignored = mask(status, "SigIgn:")
	i.Caught = mask(status, "SigCgt:")
	if pids := numbers(field(status, "NSpid:")); len(pids) > 0 {
		i.Init = pids[len(pids)-1] == 1
	}
	tids, _ := r.numbered(at(pid, "task"))
	for _, tid := range tids {
		dir := at(pid, "task/"+strconv.Itoa(tid)+"/")
		line, _ := r.whole(dir + "stat")
		ts, ok := parseStat(line)
		if !ok || ts.state == 'Z' || ts.state == 'X' {
			continue
		}
		status, _ := r.whole(dir + "status")
		thread := job.Thread{
			TID: tid, State: ts.state, Exiting: ts.exiting(), KernelTicks: ts.kernelTicks,
			Pending: mask(status, "SigPnd:") | mask(status, "ShdPnd:"), Blocked: mask(status, "SigBlk:"),
			Switches: digits(field(status, "voluntary_ctxt_switches:")),
			Tracer:   int(digits(field(status, "TracerPid:"))),
			Closing:  ts.exiting() && string(field(status, "FDSize:")) == "0",
		}
		if wait, _ := r.whole(dir + "wchan"); string(wait) != "0" {
			thread.Wait = string(wait)
		}
		if stacks && (ts.state != 'S' || len(i.Threads) == 0) {
			stack, err := r.paged(dir + "stack")
			thread.Stack = job.ParseFrames(string(stack))
			i.StackHidden = errors.Is(err, fs.ErrPermission)
		}
		i.Threads = append(i.Threads, thread)
	}
	cgroups, _ := r.whole(at(pid, "cgroup"))
	i.Frozen = frozenIn("/sys/fs/cgroup", string(cgroups))
	return i
}

// frozenIn returns the control file of the cgroup that has frozen a process.
func frozenIn(root, cgroups string) string {
	for line := range strings.Lines(cgroups) {
		parts := strings.SplitN(strings.TrimSpace(line), ":", 3)
		var mounts []string
		file := "cgroup.freeze"
		switch {
		case len(parts) < 3:
		case parts[1] == "":
			mounts = []string{root, filepath.Join(root, "unified")}
		case strings.Contains(parts[1], "freezer"):
			mounts = []string{filepath.Join(root, "freezer")}
			file = "freezer.self_freezing"
		}
		for _, mount := range mounts {
			// The freeze may be an ancestor's.
			for dir := filepath.Join(mount, parts[2]); len(dir) > len(mount); dir = filepath.Dir(dir) {
				if value, _ := os.ReadFile(filepath.Join(dir, file)); bytes.HasPrefix(value, []byte("1")) {
					return filepath.Join(dir, strings.Replace(file, "self_freezing", "state", 1))
				}
			}
		}
	}
	return ""
}

package proc

import (
	"bytes"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/quench-run/quench/internal/job"
)

// selects reports whether want covers pid, asking the cheapest things first.
// With blocked set it leaves the process's memory alone.
func (r *reader) selects(want *job.Interest, pid int, blocked bool) bool {
	if want.AnyTag || len(want.Tags) > 0 {
		tag := r.tag(pid)
		if want.AnyTag && tag.OfRun() || want.Adopted && tag.Adopted() || slices.Contains(want.Tags, tag.Run()) {
			return true
		}
	} else if want.Adopted && ownTag(pid).Adopted() {
		return true
	}
	if len(want.Leaders) > 0 {
		group, _ := unix.Getpgid(pid)
		session, _ := unix.Getsid(pid)
		if slices.Contains(want.Leaders, group) || slices.Contains(want.Leaders, session) {
			return true
		}
	}
	if len(want.UIDs)+len(want.GIDs) > 0 {
		status, _ := r.whole(at(pid, "status"))
		uid, groups := parseOwner(status)
		wanted := func(gid int) bool { return slices.Contains(want.GIDs, gid) }
		if slices.Contains(want.UIDs, uid) || slices.ContainsFunc(groups, wanted) {
			return true
		}
	}
	if want.Dying {
		if s, ok := r.stat(pid); ok && r.dying(pid, s) {
			return true
		}
	}
	if !blocked && len(want.Text) > 0 && containsAny(joined(r.memory(pid, "cmdline")), want.Text) {
		return true
	}
	if !blocked && len(want.Env) > 0 {
		environ := r.memory(pid, "environ")
		if hasEntry(environ, want.Env) || r.hasMark(want, pid, environ) {
			return true
		}
	}
	if len(want.CgroupText) > 0 {
		if text, _ := r.whole(at(pid, "cgroup")); containsAny(text, want.CgroupText) {
			return true
		}
	}
	if !want.Holders {
		return false
	}
	return len(r.holds(pid, blocked).holds) > 0
}

// joined turns a raw command line into one joined by spaces, in place.
func joined(raw []byte) []byte {
	for i, c := range raw {
		if c == 0 {
			raw[i] = ' '
		}
	}
	return raw
}

func containsAny(text []byte, needles []string) bool {
	return slices.ContainsFunc(needles, func(needle string) bool { return bytes.Contains(text, []byte(needle)) })
}

func hasEntry(environ []byte, prefixes []string) bool {
	for entry := range bytes.SplitSeq(environ, []byte{0}) {
		for _, prefix := range prefixes {
			if len(entry) >= len(prefix) && string(entry[:len(prefix)]) == prefix {
				return true
			}
		}
	}
	return false
}

// describe reads a live process, its identity first. It returns nil for one
// that is gone.
func (r *reader) describe(want *job.Interest, pid int, blocked bool) *job.Process {
	s, ok := r.stat(pid)
	if !ok || !s.alive() {
		return nil
	}
	p := &job.Process{
		ID: job.ID{PID: pid, Start: s.start}, PPID: s.ppid, PGID: s.pgid, SID: s.sid,
		State: s.state, Threads: s.threads, Kernel: s.flags&flagKernel != 0,
		Ignored: s.ignored, Comm: string(s.comm), UID: job.NoUID, Forked: s.flags&flagForked != 0, CPU: s.cpu,
		Terminal: s.terminal,
	}
	p.Dying = r.dying(pid, s)
	p.Tag = r.tag(pid)
	if settledAsKeeper(want, p.Tag) {
		return p
	}
	if s.hidden {
		p.Hidden = true
		p.Opaque = want.Holds || want.Holders
		p.UID = unix.Getuid()
		return p
	}
	if !blocked {
		p.Args = splitArgs(r.memory(pid, "cmdline"))
	}
	if want.Holds || want.Holders {
		files := r.holds(pid, blocked)
		p.Holds = files.holds
		p.Opaque = files.opaque
		p.PoolWorker = p.Forked && r.ofPoolWorker(files)
	}
	if !want.Full && p.Tag != 0 && slices.Contains(want.Tags, p.Tag) && r.isOurs(pid) {
		return p
	}
	status, _ := r.whole(at(pid, "status"))
	p.UID, p.Groups = parseOwner(status)
	if p.UID == job.NoUID {
		return nil // it has just died, and the chase will find its children
	}
	p.InnerPID = innerPID(status)
	if p.InnerPID != 0 && p.Tag.OfRun() && p.UID != r.table.uid {
		p.LentTo = r.namespaceOwner(pid)
	}
	r.readStreams(p)
	cgroups, _ := r.whole(at(pid, "cgroup"))
	if len(want.CgroupText) > 0 {
		p.Cgroups = string(cgroups)
	}
	p.Container = r.containerOf(cgroups)
	if !blocked {
		p.Env = job.Environ(r.memory(pid, "environ"))
		p.EnvRefused = p.Env == "" && r.denied
	}
	if len(want.Folders) > 0 && p.Anonymous() {
		p.Folders = r.folders(pid, want.Folders)
	}
	return p
}

// settledAsKeeper reports whether a tag is that of the supervisor or guard of
// the only run wanted, and nothing else could make its bearer a member. Reading
// the memory of a guard that is still starting would mean waiting for it.
func settledAsKeeper(want *job.Interest, tag job.Tag) bool {
	onlyItsRun := len(want.Tags) == 1 && want.Tags[0] == tag.Run() && len(want.UIDs)+len(want.GIDs) == 0
	return !want.Full && tag.Keeper() && onlyItsRun
}

func (r *reader) readStreams(p *job.Process) {
	p.Stdin = r.link(at(p.PID, "fd/0"))
	p.Stdout = r.link(at(p.PID, "fd/1"))
	p.Stderr = r.link(at(p.PID, "fd/2"))
}

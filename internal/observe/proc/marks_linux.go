package proc

import (
	"bytes"
	"maps"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/quench-run/quench/internal/job"
)

// This file reads the marks that are left on a process which has shed its environment.

// maxOpenings is how many separate openings of one file are told apart.
const maxOpenings = 16

// hasMark reports whether a process with this environment has a mark that want asks for.
func (r *reader) hasMark(want *job.Interest, pid int, environ []byte) bool {
	if !want.Anonymous && len(want.Folders) == 0 || hasEntry(environ, []string{job.LoginVar + "="}) {
		return false
	}
	if want.Anonymous && (job.IsFile(r.link(at(pid, "fd/1"))) || job.IsFile(r.link(at(pid, "fd/2")))) {
		return true
	}
	return len(want.Folders) > 0 && len(r.folders(pid, want.Folders)) > 0
}

// folders returns the working folder and the mounts' sources that contain one of these texts.
// Whichever has been removed ends in " (deleted)".
func (r *reader) folders(pid int, texts []string) (found []string) {
	note := func(folder string) {
		if slices.ContainsFunc(texts, func(text string) bool { return strings.Contains(folder, text) }) {
			found = append(found, folder)
		}
	}
	note(r.link(at(pid, "cwd")))
	if theirs := r.link(at(pid, "ns/mnt")); theirs == "" || theirs == r.link("self/ns/mnt") {
		return found
	}
	// A process that is exiting refuses this read with EINVAL, which hides nothing.
	failure := r.failure
	mounts, _ := r.paged(at(pid, "mountinfo"))
	r.failure = failure
	const sourceAt = 3
	for line := range bytes.Lines(mounts) {
		if fields := bytes.Fields(line); len(fields) > sourceAt {
			note(strings.Replace(string(fields[sourceAt]), "//deleted", " (deleted)", 1))
		}
	}
	return found
}

// opening is one process's descriptor of an open file.
type opening struct{ pid, fd, number int }

// numberOpenFiles fills in OpenFiles, for the files that an anonymous process writes to.
func (s *scan) numberOpenFiles() {
	if !s.want.Anonymous {
		return
	}
	openings := map[string][]opening{}
	for _, p := range s.found {
		for _, target := range []string{p.Stdout, p.Stderr} {
			if job.IsFile(target) && p.Anonymous() {
				openings[target] = nil
			}
		}
	}
	count := 0
	for _, pid := range slices.Sorted(maps.Keys(s.found)) {
		p := s.found[pid]
		p.OpenFiles = [2]int{}
		for i, target := range []string{p.Stdout, p.Stderr} {
			known, wanted := openings[target]
			this := opening{pid: pid, fd: i + 1}
			if same := slices.IndexFunc(known, this.sameAs); same >= 0 {
				p.OpenFiles[i] = known[same].number
			} else if wanted && len(known) < maxOpenings {
				count++
				this.number = count
				p.OpenFiles[i] = count
				openings[target] = append(known, this)
			}
		}
	}
}

// sameAs is false also where the kernel will not say.
func (o opening) sameAs(other opening) bool {
	const compareFiles = 0
	order, _, errno := unix.Syscall6(unix.SYS_KCMP,
		uintptr(o.pid), uintptr(other.pid), compareFiles, uintptr(o.fd), uintptr(other.fd), 0)
	return errno == 0 && order == 0
}

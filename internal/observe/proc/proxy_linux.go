package proc

import (
	"bytes"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/quench-run/quench/internal/job"
)

// An ssh master reaches its server through the input and output of a ProxyCommand, or of the ssh
// of a ProxyJump. When the master goes into the background, that proxy is no child of it any more.

// pipeEnd is one end of a pipe.
type pipeEnd struct {
	pipe   string
	writes bool
}

// proxies returns those of some processes that carry the connection of an ssh master.
func (t *Table) proxies(pids []int, open []openFiles) (found []int) {
	piped := func(files openFiles) bool { return files.input != "" && len(files.pipes) > 0 }
	if !slices.ContainsFunc(open, piped) {
		return nil
	}
	everyone, _ := t.list() // Without the list, no master is found.
	masters, _ := each(t, everyone, pipesOfMaster)
	masters = slices.DeleteFunc(masters, func(ends []pipeEnd) bool { return len(ends) == 0 })
	for i, files := range open {
		// A master also has its clients' streams, but there it has the same ends as they do.
		// The output is looked for on every descriptor, since `ssh -W` moves it.
		talksToIt := func(ends []pipeEnd) bool {
			readByMaster := func(pipe string) bool { return slices.Contains(ends, pipeEnd{pipe, false}) }
			return slices.Contains(ends, pipeEnd{files.input, true}) && slices.ContainsFunc(files.pipes, readByMaster)
		}
		if slices.ContainsFunc(masters, talksToIt) {
			found = append(found, pids[i])
		}
	}
	return found
}

// pipesOfMaster returns the pipes of a process, if it is an ssh master in the background.
func pipesOfMaster(r *reader, pid int) (ends []pipeEnd) {
	if name, _ := r.whole(at(pid, "comm")); string(name) != "ssh\n" {
		return nil
	}
	if !bytes.Contains(r.memory(pid, "cmdline"), []byte("[mux]")) {
		return nil
	}
	fds, _ := r.numbered(at(pid, "fd")) // Another user's master shows none.
	for _, fd := range fds {
		path := at(pid, "fd/"+strconv.Itoa(fd))
		// The mode of the link itself says how the descriptor was opened.
		var link unix.Stat_t
		err := unix.Fstatat(r.table.root, path, &link, unix.AT_SYMLINK_NOFOLLOW)
		if target := r.link(path); err == nil && job.IsPipe(target) {
			ends = append(ends, pipeEnd{target, link.Mode&unix.S_IWUSR != 0})
		}
	}
	return ends
}

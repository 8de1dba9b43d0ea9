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
	all, _ := each(t, everyone, readSSH)
	all = slices.DeleteFunc(all, func(s ssh) bool { return s.output == "" && len(s.ends) == 0 })
	for i, files := range open {
		if isProxy(files, all) {
			found = append(found, pids[i])
		}
	}
	return found
}

// isProxy reports whether a process with these files carries the connection of a master among all.
func isProxy(files openFiles, all []ssh) bool {
	// The output is looked for on every descriptor, since `ssh -W` moves it.
	talksToIt := func(master ssh) bool {
		readByMaster := func(pipe string) bool { return slices.Contains(master.ends, pipeEnd{pipe, false}) }
		writesItsInput := slices.Contains(master.ends, pipeEnd{files.input, true})
		return writesItsInput && slices.ContainsFunc(files.pipes, readByMaster)
	}
	// A master also has its clients' streams, and so both ends of the middle of `ssh a | train | ssh a`.
	feedsIt := func(client ssh) bool { return client.output == files.input }
	return slices.ContainsFunc(all, talksToIt) && !slices.ContainsFunc(all, feedsIt)
}

// ssh is what one ssh process has open.
type ssh struct {
	// ends are the pipes of a master in the background, and output is where any other writes.
	ends   []pipeEnd
	output string
}

// readSSH returns the zero value for any other program.
func readSSH(r *reader, pid int) (s ssh) {
	if name, _ := r.whole(at(pid, "comm")); string(name) != "ssh\n" {
		return s
	}
	if !bytes.Contains(r.memory(pid, "cmdline"), []byte("[mux]")) {
		return ssh{output: r.link(at(pid, "fd/1"))}
	}
	fds, _ := r.numbered(at(pid, "fd")) // Another user's master shows none.
	for _, fd := range fds {
		path := at(pid, "fd/"+strconv.Itoa(fd))
		// The mode of the link itself says how the descriptor was opened.
		var link unix.Stat_t
		err := unix.Fstatat(r.table.root, path, &link, unix.AT_SYMLINK_NOFOLLOW)
		if target := r.link(path); err == nil && job.IsPipe(target) {
			s.ends = append(s.ends, pipeEnd{target, link.Mode&unix.S_IWUSR != 0})
		}
	}
	return s
}

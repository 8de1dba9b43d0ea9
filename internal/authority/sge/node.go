package sge

import (
	"context"
	"maps"
	"os"
	"path"
	"strconv"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/authority"
	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/records"
)

const (
	settingsLimit = 5 * time.Second
	// settingsLife is how long a watch goes without reading the settings again.
	settingsLife = 5 * time.Minute
	maxGIDs      = 10000
)

// node is how this machine is set up in its cell.
type node struct {
	cell cell
	// spool is the folder of its execd, and gids the groups that are set aside for jobs.
	spool string
	gids  []int
	read  time.Time
}

// readNode keeps what is known already if qconf fails.
func (g *GridEngine) readNode(c cell) {
	g.node.read = time.Now()
	ctx, cancel := context.WithTimeout(context.Background(), settingsLimit)
	defer cancel()
	host, _ := os.Hostname() // Without it, qconf fails.
	global, err := g.output(ctx, c, "qconf", "-sconf", "global")
	if err != nil {
		return
	}
	local, err := g.output(ctx, c, "qconf", "-sconf", host)
	if err != nil && !strings.Contains(err.Error(), "not defined") {
		return
	}
	settings := parseSettings(global, " ")
	maps.Copy(settings, parseSettings(local, " "))
	short, _, _ := strings.Cut(host, ".")
	g.node.cell = c
	g.node.spool = path.Join(settings["execd_spool_dir"], short)
	g.node.gids = parseGIDs(settings["gid_range"])
}

// parseSettings reads a key and a value from each line. A backslash continues a line.
func parseSettings(text, separator string) map[string]string {
	settings := map[string]string{}
	for line := range strings.Lines(strings.ReplaceAll(text, "\\\n", "")) {
		key, value, _ := strings.Cut(line, separator)
		if _, repeated := settings[key]; !repeated {
			settings[key] = strings.TrimSpace(value)
		}
	}
	return settings
}

func parseGIDs(ranges string) (gids []int) {
	for item := range strings.FieldsSeq(strings.ReplaceAll(ranges, ",", " ")) {
		from, to, _ := strings.Cut(item, "-")
		low := positive(from)
		for gid := low; low > 0 && gid <= max(low, positive(to)) && len(gids) < maxGIDs; gid++ {
			gids = append(gids, gid)
		}
	}
	return gids
}

// isNamed reports whether a group may be a real one that gid_range happens to cover.
// A static binary cannot ask LDAP, so getent does.
func (g *GridEngine) isNamed(gid int) bool {
	const noSuchKey = 2
	if _, known := g.named[gid]; !known {
		command := child.Command{Args: []string{"getent", "group", strconv.Itoa(gid)}, Timeout: settingsLimit}
		result, err := g.runner.Run(context.Background(), command)
		g.named[gid] = err != nil || result.Code != noSuchKey
	}
	return g.named[gid]
}

// active is a task that this machine's execd has a folder for.
type active struct {
	task
	inArray bool
	// uid is job.NoUID where it is not known.
	uid int
	// gid is its extra group. A parallel job has more, and the execd forgets each when its part ends.
	gid      int
	parallel bool
	// shepherd is nil unless that is seen alive.
	shepherd *job.Process
	// script is the PID that the shepherd has started the job itself with, or 0.
	script int
}

// readActive returns the tasks in the spool, or false if that cannot be read.
func (g *GridEngine) readActive(spool string) ([]active, bool) {
	if spool == "" {
		return nil, false
	}
	result := make(chan []active, 1)
	// The spool may be on a mount that hangs.
	err := g.machine.As(&job.Process{UID: os.Geteuid()}, func() error {
		dir := path.Join(spool, "active_jobs")
		entries, err := os.ReadDir(dir)
		var all []active
		for _, entry := range entries {
			if t, _, ok := parseID(entry.Name()); ok {
				all = append(all, readFolder(t, path.Join(dir, entry.Name())))
			}
		}
		result <- all
		return err
	})
	if err != nil {
		return nil, false
	}
	all := <-result
	for i := range all {
		all[i].shepherd = g.liveShepherd(all[i].shepherd.PID)
	}
	return all, true
}

func (g *GridEngine) liveShepherd(pid int) *job.Process {
	if pid == 0 {
		return nil
	}
	if p := g.machine.Read(pid); p != nil && p.Comm == shepherd {
		return p
	}
	return nil
}

// readFolder assumes the most about what it cannot read: any user, and any group. Of the shepherd it gives the PID.
func readFolder(t task, dir string) active {
	const maxFile = 1 << 20
	read := func(name string) (text string, owner int) {
		data, owner, _ := records.Files{}.Read(path.Join(dir, name), maxFile)
		return strings.TrimSpace(string(data)), owner
	}
	text, admin := read("config")
	config := parseSettings(text, "=")
	pid, _ := read("pid")
	script, _ := read("job_pid")
	a := active{
		task: t, inArray: config["ja_task_id"] != "0", uid: job.NoUID,
		gid: positive(config["add_grp_id"]), parallel: config["pe"] != "none",
		shepherd: &job.Process{ID: job.ID{PID: positive(pid)}}, script: positive(script),
	}
	// The shepherd hands this file over to the job's user.
	if _, owner := read("error"); owner != admin && owner != 0 {
		a.uid = owner
	}
	return a
}

// precedes reports whether the task may have begun before p.
func (a active) precedes(p *job.Process) bool {
	return a.shepherd == nil || a.shepherd.Start <= p.Start
}

// hasUnknownGroups reports whether a process of this user could have any group at all from the task.
func (a active) hasUnknownGroups(uid int) bool {
	return (a.parallel || a.gid == 0) && (a.uid == job.NoUID || a.uid == uid)
}

func (a active) mark(spool string) mark {
	found := authority.Recognised(Kind, a.id(a.inArray), job.ByLineage)
	found.Scope = spool
	return mark{Recognition: found, task: a.task}
}

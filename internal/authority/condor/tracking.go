package condor

import (
	"context"
	"os"
	"os/user"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
)

// byTracking gives the processes with a slot's cgroup, a tracking group or a slot account to the one job that
// has it. When two have, as after reuse, it proves nothing. markOf returns which one a process has, or "".
func (r *pass) byTracking(kind job.Evidence, markOf func(*job.Process) string) {
	scopes := map[string][]string{}
	var loose []*job.Process
	for _, p := range r.snapshot.Processes {
		switch mark, scope := markOf(p), r.scopes[p.PID]; {
		case mark == "" || isDaemon(p):
		case scope != "":
			scopes[mark] = job.Union(scopes[mark], []string{scope})
		default:
			loose = append(loose, p)
		}
	}
	for _, p := range loose {
		switch mark := markOf(p); len(scopes[mark]) {
		case 0:
			r.place(p, "0 "+string(kind)+"-"+mark, 0, kind).by = kind
		case 1:
			r.place(p, scopes[mark][0], 0, kind)
		}
	}
}

// tracking is the groups and accounts that the admin has set aside for jobs.
type tracking struct{ gids, uids []int }

func (t *tracking) groupOf(p *job.Process) string {
	if i := slices.IndexFunc(p.Groups, func(gid int) bool { return slices.Contains(t.gids, gid) }); i >= 0 {
		return strconv.Itoa(p.Groups[i])
	}
	return ""
}

func (t *tracking) accountOf(p *job.Process) string {
	if slices.Contains(t.uids, p.UID) {
		return strconv.Itoa(p.UID)
	}
	return ""
}

// setting returns a value of this machine's configuration, or "" if it is not defined.
func (c *Condor) setting(key string) string {
	command := child.Command{Args: []string{"condor_config_val", key}, Timeout: 5 * time.Second}
	out, err := c.runner.Output(context.Background(), command)
	if err != nil {
		return ""
	}
	return strings.TrimSpace(string(out))
}

func (c *Condor) readTracking() *tracking {
	const maxGIDs = 10000
	t := &tracking{}
	if strings.EqualFold(c.setting("USE_GID_PROCESS_TRACKING"), "true") {
		low, high := number(c.setting("MIN_TRACKING_GID")), number(c.setting("MAX_TRACKING_GID"))
		for gid := low; low > 0 && gid <= min(high, low+maxGIDs); gid++ {
			t.gids = append(t.gids, gid)
		}
	}
	pattern := c.setting("DEDICATED_EXECUTE_ACCOUNT_REGEXP")
	dedicated, err := regexp.Compile("^(?:" + pattern + ")$")
	if pattern == "" || err != nil {
		return t
	}
	passwd, _ := os.ReadFile("/etc/passwd") // slot accounts are local
	for line := range strings.Lines(string(passwd)) {
		if name, _, _ := strings.Cut(line, ":"); dedicated.MatchString(name) {
			if u, err := user.Lookup(name); err == nil && number(u.Uid) > 0 {
				t.uids = append(t.uids, number(u.Uid))
			}
		}
	}
	return t
}

package condor

import (
	"context"
	"os"
	"os/user"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
)

// byTracking gives the processes with a tracking group or a slot account to the
// one job that has it. When two have, as after reuse, it proves nothing.
func (r *pass) byTracking(kind job.Evidence, ids []int, has func(*job.Process, int) bool) {
	for _, id := range ids {
		var scopes []string
		var loose []*job.Process
		for _, p := range r.snapshot.Processes {
			if scope := r.scopes[p.PID]; has(p, id) && scope != "" {
				scopes = job.Union(scopes, []string{scope})
			} else if has(p, id) && !isDaemon(p) {
				loose = append(loose, p)
			}
		}
		if len(scopes) == 0 {
			scopes = []string{"0 " + string(kind) + "-" + strconv.Itoa(id)}
		}
		for _, p := range loose {
			if len(scopes) == 1 {
				r.place(p, scopes[0], 0, kind)
			}
		}
	}
}

// tracking is the groups and accounts that the admin has set aside for jobs.
type tracking struct{ gids, uids []int }

func (c *Condor) readTracking() *tracking {
	const maxGIDs = 10000
	value := func(key string) string {
		command := child.Command{Args: []string{"condor_config_val", key}, Timeout: 5 * time.Second}
		out, err := c.runner.Output(context.Background(), command)
		if err != nil { // not defined
			return ""
		}
		return strings.TrimSpace(string(out))
	}
	t := &tracking{}
	if strings.EqualFold(value("USE_GID_PROCESS_TRACKING"), "true") {
		low, high := number(value("MIN_TRACKING_GID")), number(value("MAX_TRACKING_GID"))
		for gid := low; low > 0 && gid <= min(high, low+maxGIDs); gid++ {
			t.gids = append(t.gids, gid)
		}
	}
	pattern := value("DEDICATED_EXECUTE_ACCOUNT_REGEXP")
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

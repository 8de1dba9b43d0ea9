package job

import (
	"strconv"
	"strings"
)

// Scope is the path of a cgroup in the hierarchy by which systemd tracks processes.
type Scope string

// ScopeOf returns the scope in the text of /proc/PID/cgroup, or "".
func ScopeOf(cgroups string) Scope {
	for _, hierarchy := range []string{":name=systemd:", "\n0::"} {
		if _, rest, found := strings.Cut("\n"+cgroups, hierarchy); found {
			path, _, _ := strings.Cut(rest, "\n")
			return Scope(path)
		}
	}
	return ""
}

// OfLogin reports whether it belongs to some user's login: to a session, or to that user's own systemd.
func (s Scope) OfLogin() bool { return strings.HasPrefix(string(s), "/user.slice/") }

// OfLoginBy is OfLogin for one user.
func (s Scope) OfLoginBy(uid int) bool {
	return strings.HasPrefix(string(s), "/user.slice/user-"+strconv.Itoa(uid)+".slice/")
}

// OfSession reports whether it lies in one login session.
func (s Scope) OfSession() bool { return s.OfLogin() && strings.Contains(string(s), ".slice/session-") }

// Login is what systemd's logind does to a process when its user logs out.
type Login struct {
	User  string
	Scope Scope
	// Lingers means that the user's own systemd goes on without a session.
	Lingers bool
	// Kill, Only and Except are logind's KillUserProcesses, KillOnlyUsers and KillExcludeUsers.
	Kill         bool
	Only, Except []string
}

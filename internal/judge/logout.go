package judge

import (
	"slices"

	"github.com/quench-run/quench/internal/job"
)

// Logout says why logging out will end a run that has just been started, and what to do; or returns "".
func Logout(l job.Login) string {
	const linger, scope = "loginctl enable-linger", "systemd-run --user --scope quench run ..."
	switch {
	case l.Scope.OfLogin() && !l.Scope.OfSession() && !l.Lingers:
		return "your last logout will end this run, as systemd then stops all of your units; to keep it: " + linger
	case !l.Scope.OfSession() || !killsSession(l):
		return ""
	case l.Lingers:
		return "logout will end this run, as logind has KillUserProcesses on; start it with: " + scope
	}
	return "logout will end this run, as logind has KillUserProcesses on; run `" + linger + "`, " +
		"and start it with: " + scope
}

// killsSession follows logind's own order of rules.
func killsSession(l job.Login) bool {
	switch {
	case len(l.Except) == 0 && l.User == "root" || slices.Contains(l.Except, l.User):
		return false
	case len(l.Only) > 0:
		return slices.Contains(l.Only, l.User)
	}
	return l.Kill
}

package judge

import (
	"strings"
	"testing"

	"github.com/quench-run/quench/internal/job"
)

func TestLogout(t *testing.T) {
	session := job.ScopeOf("0::/user.slice/user-1000.slice/session-4.scope\n")
	scope := job.ScopeOf("3:cpu:/\n1:name=systemd:/user.slice/user-1000.slice/user@1000.service/app.slice/run-1.scope\n")
	for name, c := range map[string]struct {
		login job.Login
		want  string
	}{
		"a session that is left alone":   {job.Login{User: "a", Scope: session}, ""},
		"a session that is killed":       {job.Login{User: "a", Scope: session, Kill: true}, "enable-linger"},
		"lingering saves no session":     {job.Login{User: "a", Scope: session, Kill: true, Lingers: true}, "systemd-run"},
		"root is exempt by default":      {job.Login{User: "root", Scope: session, Kill: true}, ""},
		"an exempt user":                 {job.Login{User: "a", Scope: session, Kill: true, Except: []string{"a"}}, ""},
		"only others are killed":         {job.Login{User: "a", Scope: session, Kill: true, Only: []string{"b"}}, ""},
		"only this user is killed":       {job.Login{User: "a", Scope: session, Only: []string{"a"}}, "logout"},
		"a user's scope":                 {job.Login{User: "a", Scope: scope}, "enable-linger"},
		"a user's scope, with lingering": {job.Login{User: "a", Scope: scope, Kill: true, Lingers: true}, ""},
		"a system service":               {job.Login{User: "a", Scope: "/system.slice/cron.service", Kill: true}, ""},
	} {
		if got := Logout(c.login); (got == "") != (c.want == "") || !strings.Contains(got, c.want) {
			t.Errorf("%s: got %q", name, got)
		}
	}
}

func TestOnlyAHoldInTheKernelEndsARun(t *testing.T) {
	for _, c := range []struct {
		job.Diagnosis
		want bool
	}{
		{job.Diagnosis{Cause: job.CauseUninterruptible, StuckIn: new(job.CulpritGPU)}, true},
		{job.Diagnosis{Cause: job.CauseKernelSpin}, true},
		{job.Diagnosis{Cause: job.CauseUninterruptible, StuckIn: new(job.CulpritDisk)}, false},
		{job.Diagnosis{Cause: job.CauseFrozen}, false},
		{job.Diagnosis{Cause: job.CauseTraced}, false},
	} {
		if EndsRun(c.Diagnosis) != c.want {
			t.Errorf("%+v: want %v", c.Diagnosis, c.want)
		}
	}
}

package launch

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"time"

	"github.com/quench-run/quench/internal/cgroup"
	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
)

const logindWait = 2 * time.Second

// warnOfLogout tells the user of a detached run if it will not outlive the login. What cannot be read gives no warning.
func warnOfLogout(ctx context.Context, env Env) {
	login := job.Login{Scope: cgroup.Scope()}
	if !login.Scope.OfLogin() {
		return
	}
	login.User = env.UserName(os.Geteuid())
	_, err := os.Stat(filepath.Join("/var/lib/systemd/linger", login.User))
	login.Lingers = err == nil
	if login.Scope.OfSession() && askLogind(ctx, env.Runner, &login) != nil {
		return
	}
	if why := judge.Logout(login); why != "" {
		env.Console.Warn(errors.New(why))
	}
}

// askLogind reads the settings in force, which a build's default or a drop-in file may have made.
func askLogind(ctx context.Context, runner *child.Runner, login *job.Login) error {
	out, err := runner.Output(ctx, child.Command{Timeout: logindWait, Args: []string{
		"busctl", "--json=short", "get-property",
		"org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager",
		"KillUserProcesses", "KillOnlyUsers", "KillExcludeUsers",
	}})
	if err != nil {
		return err
	}
	var kill struct{ Data bool }
	var only, except struct{ Data []string }
	properties := json.NewDecoder(bytes.NewReader(out))
	err = errors.Join(properties.Decode(&kill), properties.Decode(&only), properties.Decode(&except))
	login.Kill = kill.Data
	login.Only = only.Data
	login.Except = except.Data
	return err
}

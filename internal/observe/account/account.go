// Package account looks up users. Without cgo, os/user reads only the local
// files, so users from LDAP or SSSD are fetched with getent.
package account

import (
	"context"
	"fmt"
	"os/user"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
)

const lookupLimit = 2 * time.Second

// Directory answers questions about users, and remembers the names it found.
type Directory struct {
	runner *child.Runner
	names  sync.Map
}

// New returns a directory that runs getent through runner.
func New(runner *child.Runner) *Directory { return &Directory{runner: runner} }

// Name returns the name of uid, or the number if it has none.
func (d *Directory) Name(uid int) string {
	if uid == job.NoUID {
		return "?"
	}
	cached, _ := d.names.Load(uid)
	name, ok := cached.(string)
	if !ok {
		name = strconv.Itoa(uid)
		if a, err := d.find(name); err == nil {
			name = a.Name
		}
		d.names.Store(uid, name)
	}
	return name
}

// UID resolves a name or a number. A number need not have an account.
func (d *Directory) UID(nameOrUID string) (int, error) {
	if uid, err := strconv.ParseUint(nameOrUID, 10, 32); err == nil {
		return int(uid), nil
	}
	a, err := d.find(nameOrUID)
	return a.UID, err
}

// Lookup returns all that is needed to run something as a user. A bare number
// with no account, as containers use, gets the group of the same number.
func (d *Directory) Lookup(nameOrUID string) (job.Account, error) {
	a, err := d.find(nameOrUID)
	if err != nil {
		uid, numErr := strconv.ParseUint(nameOrUID, 10, 32)
		if numErr != nil {
			return a, err
		}
		return job.Account{Name: nameOrUID, Home: "/", UID: int(uid), GID: int(uid)}, nil
	}
	// A failure is ignored, since without its supplementary groups the user only has less access.
	id := child.Command{Args: []string{"id", "-G", "--", a.Name}, Timeout: lookupLimit}
	out, _ := d.runner.Output(context.Background(), id)
	for word := range strings.FieldsSeq(string(out)) {
		if gid, err := strconv.Atoi(word); err == nil {
			a.Groups = append(a.Groups, gid)
		}
	}
	return a, nil
}

func (d *Directory) find(key string) (job.Account, error) {
	lookup := user.Lookup
	if _, err := strconv.ParseUint(key, 10, 32); err == nil {
		lookup = user.LookupId
	} else if strings.Trim(key, "0123456789") == "" {
		// getent would wrap a number this large around to another user's UID.
		return job.Account{}, fmt.Errorf("%q is no user's name or UID", key)
	}
	u, err := lookup(key)
	if err != nil {
		getent := child.Command{Args: []string{"getent", "passwd", "--", key}, Timeout: lookupLimit}
		out, _ := d.runner.Output(context.Background(), getent)
		fields := strings.Split(strings.TrimSpace(string(out)), ":")
		if len(fields) != 7 {
			return job.Account{}, fmt.Errorf("no user %q on this machine", key)
		}
		u = &user.User{Username: fields[0], Uid: fields[2], Gid: fields[3], HomeDir: fields[5]}
	}
	a := job.Account{Name: u.Username, Home: u.HomeDir}
	if _, err := fmt.Sscan(u.Uid+" "+u.Gid, &a.UID, &a.GID); err != nil {
		return a, fmt.Errorf("read the ids of user %q: %w", key, err)
	}
	return a, nil
}

// Package engine joins the stages: observe, attribute, judge, stop, verify. It
// is the only package that knows them all. Every command is a selection in
// front of it.
package engine

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/observe/account"
	"github.com/quench-run/quench/internal/observe/gpu"
	"github.com/quench-run/quench/internal/observe/proc"
	"github.com/quench-run/quench/internal/records"
	"github.com/quench-run/quench/internal/stop"
)

// Options are the settings that hold for every command.
type Options struct {
	// Policy is for jobs that have none of their own.
	Policy job.Policy
	// Keep is how long the records of ended runs are kept.
	Keep time.Duration
	// DriverTimeout is how long a listing waits for a GPU driver.
	DriverTimeout time.Duration
	// Warn hears of problems that do not fail the command.
	Warn func(error)
}

// Engine is quench on one machine.
type Engine struct {
	Options
	table    *proc.Table
	gpus     *gpu.Set
	kernel   stop.System
	runner   *child.Runner
	accounts *account.Directory
	store    *records.Store
	place    job.Place
	self     job.ID
	uid      int

	authorities job.Authorities
	lanes       []*lane
	machine     *machine
	ledger      *ledger
	// memo is set in a watch.
	memo *proc.Memo

	ancestors, pipeline func() []job.ID
	// stores caches other users' stores, so that a hung one stays known as hung.
	stores sync.Map
}

// Open returns the engine of this machine.
func Open(o Options, runner *child.Runner) (*Engine, error) {
	gpus := gpu.New("/", runner)
	table, err := proc.Open("/proc", gpus)
	if err != nil {
		return nil, err
	}
	e := &Engine{
		Options: o, table: table, kernel: stop.System{Alive: table.Alive}, runner: runner, gpus: gpus,
		place: table.Place(), uid: os.Geteuid(),
	}
	e.self, _ = table.Identify(os.Getpid())
	e.accounts = account.New(e.runner)
	e.ancestors = sync.OnceValue(func() []job.ID { return table.Ancestors(e.self.PID) })
	e.pipeline = sync.OnceValue(table.Pipeline)

	root := records.DefaultRoot(os.Getenv)
	if root == "" { // cron and systemd set no HOME
		if me, err := e.accounts.Lookup(strconv.Itoa(e.uid)); err == nil {
			root = homeRoot(me)
		}
	}
	if abs, err := filepath.Abs(root); err == nil && root != "" {
		root = abs
	}
	e.store = records.New(root, e.place.Host)
	e.store.Probe = runner.Reachable
	e.machine = &machine{Table: table, e: e}
	e.ledger = &ledger{store: e.store, warn: e.warn}
	return e, nil
}

func homeRoot(a job.Account) string {
	return records.DefaultRoot(job.Environ("HOME=" + a.Home).Get)
}

// Host is this machine's name.
func (e *Engine) Host() string { return e.place.Host }

// Audit appends a line to an audit file; by default, to the one in the state folder.
func (e *Engine) Audit(path string, line []byte) {
	if path == "" {
		path = filepath.Join(e.store.Dir(), "audit.jsonl")
	}
	e.warn(e.store.Append(path, line, false))
}

// Account looks up a user by name or UID.
func (e *Engine) Account(nameOrUID string) (job.Account, error) { return e.accounts.Lookup(nameOrUID) }

// UsageError is a request that quench refuses as it stands.
type UsageError struct{ error }

// Usage marks err as a UsageError.
func Usage(err error) error { return UsageError{err} }

// users resolves the value of --user: a name, a UID, "all", or "" for the caller.
func (e *Engine) users(name string) (job.Users, error) {
	switch name {
	case "":
		return job.Users{UID: e.uid}, nil
	case "all":
		return job.Users{All: true}, nil
	}
	uid, err := e.accounts.UID(name)
	if err != nil {
		return job.Users{}, UsageError{fmt.Errorf("--user: %w", err)}
	}
	return job.Users{UID: uid}, nil
}

// protected says why p is a part of the caller, or returns "".
func (e *Engine) protected(p *job.Process) string {
	if slices.Contains(e.ancestors(), p.ID) {
		return "an ancestor of this quench"
	}
	if (job.IsPipe(p.Stdin) || job.IsPipe(p.Stdout)) && slices.Contains(e.pipeline(), p.ID) {
		return "in this quench's pipeline"
	}
	return ""
}

// context returns what attribution needs for a stop.
func (e *Engine) context(users job.Users, plan job.Policy) attribute.Context {
	return attribute.Context{
		Self: e.self, Protected: e.protected, Users: users,
		Daemons: slices.Concat(e.Policy.Daemons, plan.Daemons), IncludeShared: plan.IncludeShared,
	}
}

func (e *Engine) warn(err error) {
	if err != nil && e.Warn != nil {
		e.Warn(err)
	}
}

// await waits for a process to exit, and reports whether it has.
func (e *Engine) await(id job.ID, limit time.Duration) bool {
	deadline := time.Now().Add(limit)
	for e.table.Alive(id) {
		left := time.Until(deadline)
		if left <= 0 {
			return false
		}
		e.kernel.Wait([]job.ID{id}, left)
	}
	return true
}

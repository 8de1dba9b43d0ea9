package engine

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/control"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/records"
)

// Selection says which jobs a command is about.
type Selection struct {
	// Jobs are names and ids.
	Jobs []string `json:"jobs,omitempty"`
	PIDs []int    `json:"pids,omitempty"`
	// Env is KEY or KEY=VALUE.
	Env     *string `json:"env,omitempty"`
	GID     *int    `json:"gid,omitempty"`
	Account *string `json:"account,omitempty"`
	GPU     *string `json:"gpu,omitempty"`
	// Text is a substring of the command line, and Ezpz all that ezpz launched.
	Text *string `json:"text,omitempty"`
	Ezpz bool    `json:"ezpz,omitempty"`
	All  bool    `json:"all,omitempty"`
	// User is whose jobs: a name, a UID, "all", or "" for the caller.
	User string `json:"user,omitempty"`
}

// Broad reports whether the selection may take jobs that the user did not name.
func (s Selection) Broad() bool { return s.broadCount() > 0 }

func (s Selection) broadCount() (n int) {
	for _, given := range []bool{s.Env != nil, s.GID != nil, s.Account != nil, s.GPU != nil, s.Text != nil, s.Ezpz, s.All} {
		if given {
			n++
		}
	}
	return n
}

// Check refuses a selection that is empty, ambiguous or far too wide.
func (s Selection) Check() error {
	var problem string
	switch named := len(s.Jobs)+len(s.PIDs) > 0; {
	case !named && !s.Broad():
		problem = "nothing is selected: give a name from `quench ls`, or one of --pid, --env, --gid, --account, --gpu, --all"
	case s.broadCount() > 1 || named && s.Broad():
		problem = "give names and PIDs, or exactly one of --env, --gid, --account, --gpu, --all"
	case slices.Contains(s.Jobs, ""):
		problem = "a job's name is empty"
	case slices.ContainsFunc(s.PIDs, func(pid int) bool { return pid <= 1 }):
		problem = "--pid must be above 1"
	case s.Env != nil && (*s.Env == "" || strings.HasPrefix(*s.Env, "=") || strings.HasSuffix(*s.Env, "=") && strings.Count(*s.Env, "=") == 1):
		problem = "--env takes KEY or KEY=VALUE, and neither may be empty"
	case s.Text != nil && strings.TrimSpace(*s.Text) == "":
		problem = "STRING is empty, and would match everything; give a part of the command line, or none for what ezpz launched"
	case s.GID != nil && *s.GID <= 0:
		problem = "--gid must be above 0"
	case s.Account != nil && *s.Account == "" || s.GPU != nil && *s.GPU == "":
		problem = "--account and --gpu cannot be empty"
	default:
		return nil
	}
	return Usage(errors.New(problem))
}

// Request is a cancel, as typed or as sent to another node.
type Request struct {
	Selection
	Override job.Override `json:"override"`
	DryRun   bool         `json:"dry_run,omitempty"`
	// Only, unless nil, holds the jobs of the plan that the user agreed to. One
	// that has started since is not taken.
	Only []string `json:"only"`
	// InFleet means that other nodes get the same request.
	InFleet bool `json:"in_fleet,omitempty"`
	// RanksOnly means that the run's own keeper asks, and will do the teardown.
	RanksOnly bool `json:"ranks_only,omitempty"`
	// Rows means that Jobs are the ids of a table's rows.
	Rows bool `json:"rows,omitempty"`
	// Follower means that another node updates the row, or tells the scheduler.
	Follower bool `json:"follower,omitempty"`

	barrier <-chan struct{}
}

// NotFoundError is a name that no job has.
type NotFoundError struct {
	Name string
	// Hint suggests what may have been meant.
	Hint string
}

func (e NotFoundError) Error() string { return fmt.Sprintf("no job named %q; %s", e.Name, e.Hint) }

// Cancel stops what a request selects. Names that are not found are in the
// error, and do not keep the other jobs from being stopped.
func (e *Engine) Cancel(request Request, steering job.Steering) (job.Receipt, error) {
	if err := request.Check(); err != nil {
		return job.Receipt{}, err
	}
	users, err := e.users(request.User)
	if err != nil {
		return job.Receipt{}, err
	}
	if request.Rows && len(request.Jobs) == 0 {
		return job.Receipt{}, Usage(errors.New("give the id of the row to cancel"))
	}
	if e.uid != 0 && users != (job.Users{UID: e.uid}) && (request.Env != nil || request.Ezpz) {
		return job.Receipt{}, Usage(errors.New("only root can read other users' environments; leave out --user"))
	}
	c := cancelling{override: request.Override, steering: steering, dryRun: request.DryRun, only: request.Only, inFleet: request.InFleet, ranksOnly: request.RanksOnly, barrier: request.barrier}
	if request.GPU != nil {
		return e.cancelGPU(*request.GPU, users, c)
	}
	if request.All {
		return e.cancelAll(users, c)
	}
	receipt := merged(nil, c.dryRun)
	names, targets, err := e.resolve(request, users, &receipt)
	if err != nil {
		return job.Receipt{}, err
	}
	for i, t := range targets {
		// Of ten cancels of one process, one asks it to end, and the others only wait and kill.
		if rule, ok := t.rule.(attribute.PIDRule); ok && !c.dryRun && !t.plan.Immediate() {
			release, leading := control.Lock(e.address(e.uid, job.NameHash(fmt.Sprint(rule.Root, t.plan.Signal))))
			defer release()
			if !leading {
				targets[i].plan.Signal = 0
			}
		}
	}
	receipts, errs := make([]job.Receipt, len(names)), make([]error, len(names))
	var all sync.WaitGroup
	for i, name := range names {
		all.Go(func() { receipts[i], errs[i] = e.cancelJob(name, request, users, c) })
	}
	rest := e.stopAll(targets, steering, c.dryRun)
	all.Wait()
	receipts = slices.DeleteFunc(receipts, func(r job.Receipt) bool { return r.Outcome == "" })
	receipt.Merge(merged(append(receipts, rest...), c.dryRun))
	return receipt, errors.Join(errs...)
}

// resolve splits a selection into the names of runs and other targets.
func (e *Engine) resolve(request Request, users job.Users, receipt *job.Receipt) (names []string, targets []target, err error) {
	add := func(id string, rule attribute.Rule, users job.Users) {
		targets = append(targets, e.target(id, rule, users, request.Override))
	}
	// These selectors say whose processes they mean, unless --user narrows them.
	anyone := users
	anyone.All = anyone.All || request.User == ""
	pids := slices.Clone(request.PIDs)
	for _, name := range slices.Compact(slices.Sorted(slices.Values(request.Jobs))) {
		if pid, ok := parsePIDJob(name); ok && !request.Rows {
			pids = append(pids, pid)
		} else {
			names = append(names, name)
		}
	}
	for _, pid := range slices.Compact(slices.Sorted(slices.Values(pids))) {
		p, err := e.rootOf(pid, receipt)
		if err != nil {
			return nil, nil, err
		}
		if p != nil {
			add(pidJob(pid), attribute.ForPID(p), anyone)
		}
	}
	switch {
	case request.Env != nil:
		key, value, hasValue := strings.Cut(*request.Env, "=")
		add("env:"+*request.Env, attribute.EnvRule{Key: key, Value: value, AnyValue: !hasValue}, users)
	case request.Text != nil:
		add("text:"+*request.Text, attribute.TextRule(*request.Text), users)
	case request.Ezpz:
		add(ezpzJob, ezpzRule(), users)
	case request.GID != nil:
		add("gid:"+strconv.Itoa(*request.GID), attribute.GIDRule(*request.GID), anyone)
	case request.Account != nil:
		uid, err := e.accounts.UID(*request.Account)
		if err == nil && uid == 0 {
			err = errors.New("root's processes are the machine itself; select them another way")
		}
		if err != nil {
			return nil, nil, Usage(fmt.Errorf("--account: %w", err))
		}
		add("account:"+*request.Account, attribute.AccountRule(uid), anyone)
	}
	return names, targets, nil
}

const ezpzJob = "ezpz:launch"

func ezpzRule() attribute.Rule { return attribute.EnvRule{Key: attribute.EzpzVar, AnyValue: true} }

func pidJob(pid int) string { return "pid:" + strconv.Itoa(pid) }

func parsePIDJob(id string) (int, bool) {
	text, ok := strings.CutPrefix(id, "pid:")
	pid, err := strconv.ParseUint(text, 10, 31)
	return int(pid), ok && err == nil && pid > 1
}

// rootOf returns the process that --pid names, or nil if that cannot be seen.
func (e *Engine) rootOf(pid int, receipt *job.Receipt) (*job.Process, error) {
	switch p := e.table.Read(pid); {
	case p == nil && e.table.Hidden(pid) || p != nil && p.Hidden: // its descendants cannot be told
		receipt.Lower(job.Unverified, fmt.Sprintf("pid %d exists, but /proc hides it from this user", pid))
	case p == nil:
		if _, thread := e.table.Identify(pid); thread {
			return nil, Usage(fmt.Errorf("%d is a thread; give its process, the Tgid in /proc/%[1]d/status", pid))
		}
		receipt.Notes = append(receipt.Notes, fmt.Sprintf("pid %d is already gone", pid))
		// A group or session that it led keeps its number from being reused.
		return &job.Process{ID: job.ID{PID: pid}, PGID: pid, SID: pid}, nil
	case p.Kernel:
		return nil, Usage(fmt.Errorf("%s is a kernel thread", describe(p)))
	case p.ID == e.self || e.protected(p) != "" && !p.Tag.Keeper():
		return nil, Usage(fmt.Errorf("%s is this quench, its ancestor or in its pipeline, and is never signalled; cancel it from another shell", describe(p)))
	default:
		return p, nil
	}
	return nil, nil
}

// cancelNamed cancels the run with this name or id.
func (e *Engine) cancelNamed(name string, users job.Users, c cancelling) (job.Receipt, error) {
	if !users.All {
		// A live supervisor can be reached without looking at anything else.
		receipt, err := e.ask(e.address(users.UID, job.NameHash(job.RunID(name).Name())), control.Request{Name: name}, c)
		if err == nil {
			return receipt, nil
		}
		c.wedged = errors.Is(err, control.ErrSilent)
	}
	runs, _, err := e.runsNamed(name, users)
	if err != nil {
		return merged(nil, c.dryRun), err
	}
	if c.wedged {
		return merged(e.takeOver(runs, c), c.dryRun), nil
	}
	return merged(e.cancelRuns(runs, c), c.dryRun), nil
}

// cancelAll cancels every run of some users that is alive or unconcluded.
func (e *Engine) cancelAll(users job.Users, c cancelling) (job.Receipt, error) {
	runs, snapshot, err := e.findRuns(records.Query{})
	if err != nil {
		return job.Receipt{}, err
	}
	runs = slices.DeleteFunc(runs, func(v *sighted) bool {
		return !users.Covers(v.run.UID) || !c.agreed(v.id()) || !e.active(v, snapshot)
	})
	return merged(e.cancelRuns(runs, c), c.dryRun), nil
}

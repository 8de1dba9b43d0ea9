// Package all is the one list of owners. A new scheduler is a package of its own, and a line in schedulers.
package all

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/quench-run/quench/internal/authority/condor"
	"github.com/quench-run/quench/internal/authority/pbs"
	"github.com/quench-run/quench/internal/authority/ray"
	"github.com/quench-run/quench/internal/authority/rows"
	"github.com/quench-run/quench/internal/authority/sge"
	"github.com/quench-run/quench/internal/authority/slurm"
	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/consult"
	"github.com/quench-run/quench/internal/containers"
	"github.com/quench-run/quench/internal/ezpz"
	"github.com/quench-run/quench/internal/fleet"
	"github.com/quench-run/quench/internal/host"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/launch"
	"github.com/quench-run/quench/internal/ledger"
	"github.com/quench-run/quench/internal/plan"
	"github.com/quench-run/quench/internal/runs"
)

// schedulers lists first those that are most often found inside another's job.
func schedulers(a job.Authorities, runner *child.Runner, m job.Machine) []job.Authority {
	return []job.Authority{
		ray.New(a.Ray, m),
		condor.New(runner, m),
		pbs.New(runner, m),
		sge.New(runner, m),
		slurm.New(runner, m),
	}
}

// Kinds returns the kinds of job that a sweep can be limited to.
func Kinds() []string {
	kinds := []string{string(job.KindRun), string(rows.Kind)}
	for _, s := range slices.Backward(schedulers(job.Authorities{}, nil, nil)) {
		kinds = append(kinds, string(s.Traits().Kind))
	}
	return append(kinds, string(job.Pod))
}

func launchers() (all []job.Launcher) {
	for _, s := range schedulers(job.Authorities{}, nil, nil) {
		all = append(all, s.Traits().Launchers()...)
	}
	return all
}

// Owners are all that one quench knows.
type Owners struct {
	Runs  *runs.Owner
	Fleet *fleet.Client
	// List has them in the order in which their jobs nest, innermost first.
	List []plan.Owner

	host   *host.Host
	runner *child.Runner
}

// Open returns the owners that need no authority.
func Open(h *host.Host, runner *child.Runner) *Owners {
	o := &Owners{host: h, runner: runner, Fleet: &fleet.Client{Host: h, Runner: runner}}
	o.Runs = runs.New(h, runs.Options{
		Fleet: o.Fleet, Launchers: launchers(),
		LeaveGuard: func(run job.Run) error { return launch.LeaveGuard(runner, run) },
	})
	o.List = []plan.Owner{o.Runs, ezpz.Owner{Host: h}}
	for _, engine := range []job.Kind{job.Docker, job.Podman, job.Pod} {
		o.List = append(o.List, &containers.Owner{Host: h, Engine: engine})
	}
	return o
}

// Consult adds the tables and the schedulers. user is as in job.ListRequest; a
// table still covers only the caller's processes unless it or user says more.
func (o *Owners) Consult(a job.Authorities, user string) error {
	for _, kind := range a.Only {
		if !slices.Contains(Kinds(), string(kind)) {
			return job.Usage(fmt.Errorf("--only %q is none of %v", kind, Kinds()))
		}
	}
	shared := consult.Shared{
		Stopper: o.Runs.Stopper(), Named: o.Runs, Fleet: o.Fleet,
		Machine: consult.NewMachine(o.host, launchers()), Ledger: ledger.New(o.host),
	}
	a.Tables = slices.Clone(a.Tables)
	owners, err := o.tables(a, user, shared)
	if err != nil {
		return err
	}
	users, err := o.host.Viewers(user)
	if err != nil {
		return err
	}
	for _, s := range schedulers(a, o.runner, shared.Machine) {
		owners = append(owners, consult.New(shared, s, job.Terms{Users: users, Settle: a.Settle, Teardown: a.Teardown}))
	}
	owners = slices.DeleteFunc(owners, func(owner plan.Owner) bool { return !a.Covers(owner.Traits().Kind) })
	o.List = slices.Insert(o.List, 1, owners...)
	o.Fleet.Authorities = a
	return nil
}

// tables opens the tables, and writes each one's database back in full, for other nodes.
func (o *Owners) tables(a job.Authorities, user string, shared consult.Shared) (owners []plan.Owner, err error) {
	if len(a.Tables) == 0 {
		const hint = "a row's job is found only with its --db, --table and --match, or with them in config.toml"
		return []plan.Owner{consult.New(shared, absent{prefix: string(rows.Kind) + ":", hint: hint}, job.Terms{})}, nil
	}
	for i, spec := range a.Tables {
		table, err := rows.Open(spec, o.runner)
		if err != nil && !a.Optional {
			return nil, err
		}
		if err != nil {
			o.host.Warn(fmt.Errorf("going on without the configured table %s: %w", spec.Table, err))
			broken := absent{rows.Prefix(spec), "its table could not be opened", spec.Table, err.Error()}
			owners = append(owners, consult.New(shared, broken, job.Terms{}))
			continue
		}
		users, err := o.host.Users(cmp.Or(user, spec.User))
		if err != nil {
			return nil, err
		}
		table.Place = o.host.Place
		table.Sole = len(a.Tables) == 1
		table.Beside = a.Tables
		a.Tables[i].DB = table.DB
		terms := job.Terms{
			Users: users, Settle: spec.Settle, Teardown: spec.Teardown,
			Announce: spec.Announce, ReapFinished: spec.ReapFinished, LostAfter: spec.LostAfter,
		}
		owners = append(owners, consult.New(shared, table, terms))
	}
	return owners, nil
}

// absent stands in for a table that is not there, so that an id of its form gets the reason.
type absent struct{ prefix, hint, label, broken string }

func (a absent) Traits() job.Traits {
	return job.Traits{Kind: rows.Kind, Prefix: a.prefix, Absent: true, Label: a.label, Broken: a.broken}
}

func (absent) Interest() job.Interest                          { return job.Interest{} }
func (absent) Recognise(*job.Snapshot) map[int]job.Recognition { return nil }
func (absent) Ask(context.Context, []job.Subject) []job.Answer { return nil }

func (a absent) Resolve(_ context.Context, id string, _ []job.Subject) (job.Resolution, error) {
	return job.Resolution{}, job.NotFoundError{Name: a.prefix + id, Hint: a.hint}
}

func (absent) Cancel(context.Context, string, []job.Subject) (job.Cancellation, error) {
	return job.Cancellation{}, job.ErrNoSuchJob
}

package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/plan"
)

// selectNamed plans the cancel of the jobs and PIDs that a request names.
func (e *Engine) selectNamed(ctx context.Context, request job.CancelRequest, order plan.Order) (plan.Plan, error) {
	pids := slices.Clone(request.PIDs)
	var names []string
	for _, name := range slices.Compact(slices.Sorted(slices.Values(request.Jobs))) {
		if pid, ok := job.ParsePIDJob(name); ok && !request.Rows {
			pids = append(pids, pid)
		} else {
			names = append(names, name)
		}
	}
	var ofPIDs plan.Plan
	for _, pid := range slices.Compact(slices.Sorted(slices.Values(pids))) {
		p, err := e.selectPID(ctx, pid, anyone(request, order), order)
		if err != nil {
			return plan.Plan{}, err
		}
		ofPIDs.Add(p)
	}
	e.asListed(ctx, ofPIDs.Steps, request.Jobs)
	plans, errs := make([]plan.Plan, len(names)), make([]error, len(names))
	var all sync.WaitGroup
	for i, name := range names {
		all.Go(func() { plans[i], errs[i] = e.selectName(ctx, name, request.Rows, order) })
	}
	all.Wait()
	var p plan.Plan
	for _, part := range append(plans, ofPIDs) {
		p.Add(part)
	}
	return p, errors.Join(errs...)
}

// claimant returns the owner that a name's form points to, if any, with the rest
// of the name. With configured, it must be one that the user has described.
func (e *Engine) claimant(name string, configured bool) (owner plan.Owner, id string, err error) {
	candidates := having(e.all, func(t job.Traits) bool { return t.Configured || !configured })
	claimants := having(candidates, func(t job.Traits) bool {
		return t.Prefix != "" && strings.HasPrefix(name, t.Prefix) && name != t.Prefix
	})
	switch {
	case len(claimants) == 1:
		return claimants[0], strings.TrimPrefix(name, claimants[0].Traits().Prefix), nil
	case len(claimants) == 0 && !configured:
		return nil, name, nil
	case len(claimants) == 0 && len(candidates) == 1:
		return candidates[0], name, nil
	}
	const text = "%s may be in several of the configured tables; choose one with --table and --db"
	return nil, "", job.Usage(fmt.Errorf(text, name))
}

// selectName plans the cancel of one job, by the name or id that `ls` gives it.
func (e *Engine) selectName(ctx context.Context, name string, configured bool, order plan.Order) (plan.Plan, error) {
	owner, id, err := e.claimant(name, configured)
	if err != nil {
		return plan.Plan{}, err
	}
	owners := []plan.Owner{owner}
	if owner == nil {
		owners = slices.Concat(having(e.owners, func(t job.Traits) bool { return t.BareIDs }), e.supervisors())
	}
	for i, owner := range owners {
		order.Tentative = i < len(owners)-1
		var p plan.Plan
		p, err = owner.Select(ctx, id, order)
		if !job.IsNotFound(err) {
			return p, err
		}
	}
	return plan.Plan{}, e.withHint(ctx, err)
}

// Names returns what users may call the jobs here. It asks no owner about them, and no driver.
func (e *Engine) Names(ctx context.Context, ended bool) []string {
	return slices.Concat(e.supervisedNames(ended), e.ownedIDs(ctx))
}

func (e *Engine) supervisedNames(ended bool) (names []string) {
	for _, owner := range e.supervisors() {
		names = append(names, owner.Names(nil, ended)...)
	}
	return names
}

func (e *Engine) ownedIDs(ctx context.Context) (ids []string) {
	owners := having(e.owners, func(t job.Traits) bool { return !t.Supervises })
	snapshot, err := plan.Scan(ctx, e.Host, owners, job.Interest{})
	if err != nil {
		return nil // These are only suggestions.
	}
	for _, owner := range owners {
		ids = append(ids, owner.Names(snapshot, false)...)
	}
	return ids
}

package stop

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
)

// Only its parent ties an untagged child to a job. So no member is signalled
// before it has been tagged, and all of its children have been seen.

var errUnreadChild = errors.New("it was left running, as it may have a child that would be lost without it")

// requireClearView fails a look if a member may have a child that is both unread and untagged.
func requireClearView(pursuits []*pursuit) error {
	for _, p := range pursuits {
		if p.failure == nil {
			continue
		}
		candidates := slices.Clone(p.last.Members)
		for _, newcomer := range p.newcomers() {
			candidates = append(candidates, job.Member{Process: newcomer.Process})
		}
		for _, m := range candidates {
			if m.UnreadChild && !p.followsChildrenOf(m) {
				return fmt.Errorf("%w; of %s, %w", p.failure, m.Describe(), errUnreadChild)
			}
		}
	}
	return nil
}

// adoptAll tags the new members of each job, and reports whether another scan has
// to follow. A child that was born between the scan and its parent's tag can be
// found only while that parent lives.
func (s *session) adoptAll(pursuits []*pursuit, snapshot *job.Snapshot) (outdated bool, err error) {
	anyNew := false
	var complete []*pursuit
	for _, p := range pursuits {
		tried, all, err := s.adopt(p, snapshot)
		if err != nil {
			return false, fmt.Errorf("%w; %w", err, errUnreadChild)
		}
		anyNew = anyNew || tried
		if all && snapshot.Complete() {
			complete = append(complete, p)
		}
	}
	if anyNew && (snapshot.Unsettled || s.Host.Processes.LastPID() != snapshot.Last.PID) {
		return true, nil
	}
	for _, p := range complete {
		p.context.AllTagged = true
	}
	return false, nil
}

// adopt tags the new members of a job that quench did not start. It reports
// whether there were any, and whether every member now has an adopted tag.
func (s *session) adopt(p *pursuit, snapshot *job.Snapshot) (tried, all bool, err error) {
	if p.Run != nil {
		return false, false, nil
	}
	ofRun := func(m job.Member) bool { return m.Tag.OfRun() }
	all = len(p.last.Members) > 0 && !slices.ContainsFunc(p.last.Members, ofRun)
	for id, tag := range p.Adoption.Tags(p.last.Members, p.context.Known) {
		if p.visited[id] && !snapshot.Get(id.PID).Tag.OfMovedOn() { // It has refused a tag before.
			all = false
			continue
		}
		tagged, err := s.Host.Signals.Adopt(id, tag)
		if err != nil {
			return true, false, err
		}
		tried = true
		all = all && (tagged || s.Host.IsDead(id))
	}
	return tried, all, nil
}

// MoveOn takes the tag of a stop from a worker that has made a new claim, and from the helpers that it had
// before its last one. They would otherwise hand that tag to the processes of its next job.
func (s Stopper) MoveOn(ctx context.Context, worker job.ID, last job.Tenure) error {
	p, err := s.Host.Read(worker.PID)
	if p == nil || !p.Tag.Adopted() || p.Tag.OfMovedOn() {
		return err
	}
	tag := job.MovedOnTag(worker)
	if _, err := s.Host.Signals.Adopt(worker, tag); err != nil {
		return err
	}
	snapshot, err := s.Host.Processes.Scan(ctx, job.Interest{PIDs: []int{worker.PID}})
	if err != nil || !snapshot.Has(worker) {
		return err
	}
	for _, helper := range attribute.Helpers(snapshot, worker, last) {
		_, failure := s.Host.Signals.Adopt(helper.ID, tag)
		err = errors.Join(err, failure)
	}
	return err
}

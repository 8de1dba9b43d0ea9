package consult

import (
	"context"
	"path"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/authority"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/pattern"
	"github.com/quench-run/quench/internal/plan"
)

// historyEvery is the least time between two questions about a scheduler's recent jobs, unless a job's stop comes sooner.
const historyEvery = 30 * time.Second

// history is what an owner has asked and stored about processes without labels.
type history struct {
	mu sync.Mutex
	// asked holds the processes that were adrift at the last answer.
	asked map[job.ID]bool
	next  time.Time
	// shed are the processes without labels among the sightings that were stored last.
	shed []job.ID
}

// Saw implements plan.Witness.
func (o *Owner) Saw(s plan.Survey) {
	if !o.recognition.usesMarks() {
		return
	}
	steps, err := o.recognised(s)
	if err != nil {
		return // The pass reports it.
	}
	var seen []job.Sighting
	for _, step := range steps {
		seen = append(seen, o.recognition.marks.Sightings(step.Members)...)
	}
	all := o.recognition.replace(s.Snapshot, seen)
	var shed []job.ID
	var stored []job.Sighting
	for _, sighting := range all {
		if p := s.Snapshot.Get(sighting.PID); p != nil && !o.recognition.marks.Labelled(p) {
			shed = append(shed, sighting.ID)
			stored = append(stored, sighting)
		}
	}
	if !slices.Equal(shed, o.history.shed) { // An epilog or a sweep may come before this watch's next pass.
		o.history.shed = shed
		o.host.Warn(o.host.Store.SaveSightings(o.host.Place, o.traits.Identity, stored))
	}
}

// askHistory asks the scheduler whose output the processes that are adrift have, once for each.
func (o *Owner) askHistory(ctx context.Context, snapshot *job.Snapshot) {
	if _, remembers := o.authority.(job.Historian); !remembers {
		return
	}
	o.history.mu.Lock()
	defer o.history.mu.Unlock()
	adrift := o.adrift(snapshot)
	isNew := func(p *job.Process) bool { return !o.history.asked[p.ID] }
	if !slices.ContainsFunc(adrift, isNew) || time.Now().Before(o.history.next) {
		return
	}
	o.history.next = time.Now().Add(min(historyEvery, o.terms.Settle/2))
	stints, err := o.recentStints(ctx, adrift)
	if err != nil {
		return // Nothing has suggested that these processes are a job's.
	}
	o.history.asked = map[job.ID]bool{}
	hasThisNode := o.nodeFinder(ctx)
	for _, p := range adrift {
		o.history.asked[p.ID] = true
		sighting, tied := attribute.ByOutput(p, o.Machine.Started(p.ID), o.throughLinks(p, stints), hasThisNode)
		if tied {
			o.recognition.add([]job.Sighting{sighting})
		}
	}
}

// escaped matches a character that a pattern takes literally.
var escaped = pattern.Lazy(`\\(.)`)

// throughLinks adds the real paths of the output files that may be p's. The kernel names a file without symbolic links.
func (o *Owner) throughLinks(p *job.Process, stints []job.Stint) []job.Stint {
	stints = slices.Clone(stints)
	for i, stint := range stints {
		for _, output := range stint.Outputs {
			folder, name := path.Split(output)
			named := func(target string) bool {
				matches, _ := path.Match(name, path.Base(target)) // A bad pattern matches nothing.
				return matches
			}
			if stint.UID != p.UID || !named(p.Stdout) && !named(p.Stderr) {
				continue
			}
			resolved, err := authority.ReadAs(o.Machine, p, func() ([]byte, error) {
				resolved, err := filepath.EvalSymlinks(escaped().ReplaceAllString(folder, "$1"))
				return []byte(resolved), err
			})
			if err == nil {
				stints[i].Outputs = append(slices.Clip(stints[i].Outputs), path.Join(authority.Literal(string(resolved)), name))
			}
		}
	}
	return stints
}

func (o *Owner) adrift(snapshot *job.Snapshot) []*job.Process {
	found, _ := o.recognition.Recognise(snapshot) // The caller reports a failure.
	return slices.DeleteFunc(slices.Clone(snapshot.Processes), func(p *job.Process) bool {
		_, recognised := found[p.PID]
		writes := job.IsFile(p.Stdout) || job.IsFile(p.Stderr)
		return recognised || !writes || !o.terms.Users.Take(p) || p.ID == o.host.Self || !o.recognition.marks.Adrift(p)
	})
}

// recentStints returns the jobs that these processes' users have lately had, if this is one of the scheduler's nodes.
func (o *Owner) recentStints(ctx context.Context, processes []*job.Process) ([]job.Stint, error) {
	historian, remembers := o.authority.(job.Historian)
	if !remembers || len(o.traits.NodeDaemons) == 0 {
		return nil, nil
	}
	daemons, err := o.Machine.scanDaemons(ctx)
	if err != nil {
		return nil, err
	}
	isDaemon := func(p *job.Process) bool { return slices.Contains(o.traits.NodeDaemons, p.Comm) }
	if !slices.ContainsFunc(daemons.Processes, isDaemon) && !o.Machine.Hidden(1) {
		return nil, nil
	}
	var uids []int
	for _, p := range processes {
		uids = job.Union(uids, []int{p.UID})
	}
	ctx, cancel := context.WithTimeout(ctx, answerLimit)
	defer cancel()
	return historian.Stints(ctx, "", uids)
}

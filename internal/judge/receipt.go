package judge

import (
	"cmp"
	"slices"

	"github.com/quench-run/quench/internal/job"
)

// OverSSH is no more than a note, since an ssh may as well be a copy or a tunnel.
// Nodes send this text, so it never changes.
const OverSSH = "the job was running commands on other machines through ssh; " +
	"--all-nodes or --hostfile stops and verifies it there too"

// Receipt writes down the facts about the job with this id. With an empty id
// they are about a whole command, whose jobs are its parts.
func Receipt(id string, f Facts) job.Receipt {
	outcome := Outcome(f)
	f.Parts = withoutRepeats(f.Parts)
	r := job.Receipt{
		Outcome: outcome, GPUFreed: freed(f), GPUs: slices.Clone(f.GPU.Falls),
		DryRun: f.Preview, Alarm: f.Alarm, Settling: f.Settling,
		Stopped: append([]job.Stopped{}, f.Earlier...), Spared: append([]job.Spared{}, f.Left...),
		Survivors: []job.Survivor{}, Jobs: []job.Result{},
		Notes: job.Union([]string{}, ownNotes(id, f)), Errors: []string{},
	}
	if id != "" {
		r.Jobs = append(r.Jobs, job.Result{
			ID: id, Outcome: r.Outcome, Teardown: f.Teardown, BeganOn: f.BeganOn, Open: !f.Preview && !Cleared(f),
		})
	}
	listProcesses(&r, id, f)
	for _, gap := range slices.Concat(f.Gaps, f.Suspects) {
		if weigh(gap.Kind).failure {
			r.Errors = job.Union(r.Errors, []string{gap.Text})
		} else {
			r.Notes = job.Union(r.Notes, []string{gap.Text})
		}
	}
	for _, part := range f.Parts {
		include(&r, part)
	}
	if len(f.Ranks) > 0 {
		includeRanks(&r, f)
	}
	if len(r.Nodes) > 0 {
		// A run's keeper and a cancel on all nodes may both have reached a rank.
		r.Stopped = job.EachOnce(r.Stopped, func(entry job.Entry) job.Entry { return entry })
	}
	if f.Released != "" {
		release(&r, f.Released)
	}
	if f.Withdrawn != "" {
		r.Spared = slices.DeleteFunc(r.Spared, func(p job.Spared) bool { return p.Reason == f.Withdrawn })
	}
	r.Spared = slices.DeleteFunc(r.Spared, func(p job.Spared) bool {
		return p.Host == "" && slices.Contains(f.Supervisors, p.PID)
	})
	if id == "" {
		capResults(&r, f)
	}
	return r
}

// freed is nil when a device was held and the amount is unknown.
func freed(f Facts) *int64 {
	switch {
	case job.NodeFailed.In(f.Gaps):
		return nil
	case f.Claim == nil || f.Preview:
		return new(int64)
	}
	return f.GPU.Freed
}

func listProcesses(r *job.Receipt, id string, f Facts) {
	for _, m := range f.Members {
		entry := job.EntryOf(m.Process, id)
		switch {
		case f.Preview || m.Liveness == job.Dead:
			r.Stopped = append(r.Stopped, job.Stopped{Entry: entry, Signal: m.Signal, Evidence: m.Evidence})
		case m.Liveness == job.Alive:
			survivor := job.Survivor{
				Entry: entry, Start: m.Start, Evidence: m.Evidence, Reason: m.Reason, Diagnosis: m.Diagnosis,
			}
			if m.Diagnosis != nil {
				survivor.Cause = m.Diagnosis.Cause
			}
			r.Survivors = append(r.Survivors, survivor)
		}
	}
	for _, p := range f.Spared {
		// A supervisor stands for its guard.
		supervises := func(other job.Exempt) bool { return other.PID == p.PPID && other.Tag.Keeper() }
		if p.Tag.Role() != job.RoleGuard || !slices.ContainsFunc(f.Spared, supervises) {
			r.Spared = append(r.Spared, job.Spared{Entry: job.EntryOf(p.Process, id), Reason: p.Reason})
		}
	}
}

// include adds the lists of a part.
func include(r *job.Receipt, part job.Receipt) {
	r.GPUFreed = job.Sum(r.GPUFreed, part.GPUFreed)
	for _, fall := range part.GPUs {
		countFall(r, fall)
	}
	r.Stopped = append(r.Stopped, part.Stopped...)
	r.Survivors = append(r.Survivors, part.Survivors...)
	r.Spared = append(r.Spared, part.Spared...)
	r.Alarm = cmp.Or(r.Alarm, part.Alarm)
	r.Settling = job.Union(r.Settling, part.Settling)
	r.Notes = job.Union(r.Notes, part.Notes)
	r.Errors = job.Union(r.Errors, part.Errors)
	for _, result := range part.Jobs {
		result.Outcome = result.Outcome.Worse(job.Gone)
		countJob(r, result)
	}
	for _, node := range part.Nodes {
		countNode(r, node)
	}
}

// countFall lists a device once. Jobs that end together may each have seen the
// other's memory go, so they are not credited with more than the device has lost.
func countFall(r *job.Receipt, fall job.Fall) {
	i := slices.IndexFunc(r.GPUs, func(f job.Fall) bool { return f.Host == fall.Host && f.Device == fall.Device })
	if i < 0 {
		r.GPUs = append(r.GPUs, fall)
		return
	}
	listed := &r.GPUs[i]
	least, sum := max(listed.Freed, fall.Freed), listed.Freed+fall.Freed
	listed.Freed = sum
	if job.Sum(job.Sum(listed.Before, listed.Used), job.Sum(fall.Before, fall.Used)) == nil {
		return
	}
	listed.Before = new(max(*listed.Before, *fall.Before))
	listed.Used = new(min(*listed.Used, *fall.Used))
	listed.Freed = max(min(sum, *listed.Before-*listed.Used), least)
	r.GPUFreed = job.Sum(r.GPUFreed, new(listed.Freed-sum))
}

// withoutRepeats drops the receipt of a run that was selected beside the run around it, which tells of it too.
func withoutRepeats(parts []job.Receipt) []job.Receipt {
	nested := slices.DeleteFunc(slices.Clone(parts), func(part job.Receipt) bool { return len(part.Jobs) < 2 })
	return slices.DeleteFunc(slices.Clone(parts), func(part job.Receipt) bool {
		return slices.ContainsFunc(nested, func(outer job.Receipt) bool {
			hasRun := func(result job.Result) bool { return sameRun(result, part.Jobs[0]) }
			return len(part.Jobs) > 0 && len(outer.Jobs) > len(part.Jobs) && slices.ContainsFunc(outer.Jobs, hasRun) &&
				includesAll(outer, part)
		})
	})
}

func includesAll(outer, part job.Receipt) bool {
	listed := map[job.Entry]bool{}
	for _, p := range outer.Stopped {
		listed[p.Entry] = true
	}
	missing := slices.ContainsFunc(part.Stopped, func(p job.Stopped) bool { return !listed[p.Entry] })
	return !missing && outer.Outcome.Worse(part.Outcome) == outer.Outcome && len(part.Errors) <= len(outer.Errors)
}

func sameRun(a, b job.Result) bool {
	return a.ID == b.ID && a.Host == b.Host && a.User == b.User && job.RunID(a.ID).Valid()
}

// countJob lists a run once, however many stops have met it.
func countJob(r *job.Receipt, result job.Result) {
	i := slices.IndexFunc(r.Jobs, func(listed job.Result) bool { return sameRun(listed, result) })
	if i < 0 {
		r.Jobs = append(r.Jobs, result)
		return
	}
	listed := &r.Jobs[i]
	listed.Outcome = listed.Outcome.Worse(result.Outcome)
	listed.Open = listed.Open || result.Open
	listed.Teardown = cmp.Or(listed.Teardown, result.Teardown)
}

// countNode lists a node once, however many ways it was reached.
func countNode(r *job.Receipt, node job.NodeResult) {
	i := slices.IndexFunc(r.Nodes, func(listed job.NodeResult) bool { return listed.Host == node.Host })
	if i < 0 {
		i = len(r.Nodes)
		r.Nodes = append(r.Nodes, node)
	}
	listed := &r.Nodes[i]
	listed.Outcome = listed.Outcome.Worse(node.Outcome)
	listed.Local = listed.Local || node.Local
	listed.Error = cmp.Or(listed.Error, node.Error)
	listed.Code = cmp.Or(listed.Code, node.Code)
}

func includeRanks(r *job.Receipt, f Facts) {
	r.Notes = withoutSSHNote(r.Notes)
	countNode(r, job.NodeResult{Host: f.Host, Local: true, Outcome: localOutcome(f)})
	for _, rank := range f.Ranks {
		rank.Jobs = nil // They are all the run itself.
		include(r, rank)
	}
}

func withoutSSHNote(notes []string) []string {
	return slices.DeleteFunc(slices.Clone(notes), func(note string) bool { return note == OverSSH })
}

// release lists as stopped the processes that were spared for their owner to end.
func release(r *job.Receipt, reason string) {
	held := func(p job.Spared) bool { return p.Reason == reason }
	for _, p := range r.Spared {
		if held(p) {
			r.Stopped = append(r.Stopped, job.Stopped{Entry: p.Entry, Evidence: []job.Evidence{job.ByMarker}})
		}
	}
	r.Spared = slices.DeleteFunc(r.Spared, held)
}

// capResults keeps a job from reading better than a command whose doubt is about
// all of its jobs, as when a node that may have had any of them did not answer.
func capResults(r *job.Receipt, f Facts) {
	unasked := slices.ContainsFunc(r.Nodes, func(node job.NodeResult) bool { return node.Error != "" })
	elsewhere := job.NotAsked.In(f.Gaps) || job.RunsElsewhere.In(f.Gaps)
	if !unasked && (f.Preview || !elsewhere) {
		return
	}
	for i := range r.Jobs {
		r.Jobs[i].Outcome = r.Jobs[i].Outcome.Worse(job.Unverified)
	}
}

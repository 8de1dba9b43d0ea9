package consult

import (
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/ledger"
	"github.com/quench-run/quench/internal/plan"
)

// proofPoll is how often a cancel that waits reads the board. It needs no LISTEN, so it works through a pooler.
const proofPoll = 40 * time.Millisecond

// followTime is how long a watch on this node may take to announce a stop that a cancel has led.
const followTime = 2 * time.Second

func digest(parts ...string) string {
	return fmt.Sprintf("%.10x", sha256.Sum256(fmt.Appendf(nil, "%q", parts)))
}

func (o *Owner) place() string {
	return digest(o.host.Place.Boot, fmt.Sprint(o.host.Place.PIDNamespace))
}

// proven adds to the task of a named cancel what other nodes say of the job. It begins just after the row has changed.
func (o *Owner) proven(ctx context.Context, task plan.Task, t told, steering job.Steering) plan.Task {
	board, hasBoard := o.authority.(job.Board)
	if !hasBoard || !t.proves || t.Order.InFleet {
		return task
	}
	c := judge.RowCancel{Name: o.traits.Prefix + t.Request.ID, Was: t.was, Place: o.place(), Waited: t.Order.Wait > 0}
	began := time.Now()
	finish := task.Finish
	task.Finish = func(f judge.Facts) job.Receipt {
		// A watch on this very node may yet stop what this cancel has had to leave out.
		var leftOut []job.Gap
		if len(f.Members) == 0 {
			f.Gaps, leftOut = splitOff(f.Gaps, t.Doubts)
		}
		own := finish(f)
		c.SeenHere = showsThisAttempt(own, t.was) || len(t.Subject.Processes) > 0 || t.Target.Run != nil
		c.Doubted = own.Outcome != job.Gone
		var earlier job.Outcome
		if !c.SeenHere {
			t = o.sinceFirstCancel(t)
			c.Was = t.was
			earlier = o.outcomeHere(ctx, t)
			c.SeenHere = earlier != ""
		}
		proof := o.awaitProof(ctx, board, t, c, began, steering)
		if earlier != "" && earlier != job.Gone && own.Outcome == job.Gone {
			const text = "no process of %s is found now, but its stop here ended as %s; to check the GPUs: quench gpu"
			proof.Gaps = append(proof.Gaps, job.NotAsked.Gap(fmt.Sprintf(text, c.Name, earlier)))
		}
		nothingFound := !c.SeenHere && !c.Doubted && len(proof.Gaps)+len(proof.Parts) == 0
		if nothingFound && t.was == job.RowWaiting {
			o.Ledger.NoteUnstarted(o.record(t.Step))
		}
		if !c.SeenHere && len(proof.Parts) == 0 {
			proof.Gaps = append(o.unmatched(t.Request.ID), proof.Gaps...)
		}
		for _, gap := range leftOut {
			if o.host.MayLive(gap.Process.ID) {
				proof.Gaps = append(proof.Gaps, gap)
			}
		}
		whole := judge.OfParts(false, append([]job.Receipt{own}, proof.Parts...), proof.Gaps...)
		return judge.Receipt("", whole.With(proof.Notes...))
	}
	return task
}

// splitOff takes from some gaps those that are doubts about a process.
func splitOff(gaps, doubts []job.Gap) (rest, taken []job.Gap) {
	for _, gap := range gaps {
		if gap.Process != nil && slices.Contains(doubts, gap) {
			taken = append(taken, gap)
		} else {
			rest = append(rest, gap)
		}
	}
	return rest, taken
}

// showsThisAttempt reports whether a cancel has met a process of the attempt that it is about.
// If it has found the row live, what only an unfinished stop had found is of an earlier one.
func showsThisAttempt(r job.Receipt, was job.Standing) bool {
	ofItsOwn := func(e job.Evidence) bool { return e != job.ByLineage && e != job.ByTag }
	current := func(p job.Stopped) bool { return was != job.RowLive || slices.ContainsFunc(p.Evidence, ofItsOwn) }
	return len(r.Survivors) > 0 || slices.ContainsFunc(r.Stopped, current)
}

func (o *Owner) unmatched(id string) (gaps []job.Gap) {
	if matcher, matches := o.authority.(job.Matcher); matches {
		for _, advice := range matcher.Unmatched(id) {
			gaps = append(gaps, job.Remark.Gap(advice))
		}
	}
	return gaps
}

// sinceFirstCancel makes a cancel that is repeated the same as the first, which has found the row live.
func (o *Owner) sinceFirstCancel(t told) told {
	switch since := o.Ledger.Load(o.record(t.Step)).UnprovenSince; {
	case t.was == job.RowLive && !t.unreachable:
		o.Ledger.NoteUnproven(o.record(t.Step), t.at)
	case t.was == job.RowEnded && !since.IsZero():
		t.was = job.RowLive
		t.at = since
	}
	return t
}

// outcomeHere returns how this machine has seen a cancelled job end that has no process now, or "" if it has not.
func (o *Owner) outcomeHere(ctx context.Context, t told) (outcome job.Outcome) {
	if !t.was.Over() {
		return ""
	}
	if outcome := o.outcomeOfNamesake(ctx, t); outcome != "" {
		return outcome
	}
	// What follows is not checked again, and a row that has succeeded has mostly had another attempt since.
	if t.was == job.RowFinished && !t.failed {
		return ""
	}
	for _, id := range t.Request.Resolution.IDs {
		step := t.Step
		step.Subject.Key = o.traits.KeyOf(id)
		switch r := o.Ledger.Load(o.record(step)); {
		case r.Unstarted || ledger.Cleared(r) && r.Outcome == job.Gone:
			return job.Gone
		case ledger.Cleared(r):
			outcome = r.Outcome
		}
	}
	return outcome
}

func (o *Owner) awaitProof(
	ctx context.Context, board job.Board, t told, c judge.RowCancel, began time.Time, steering job.Steering,
) judge.Proof {
	deadline := began.Add(t.Order.Wait)
	// A watch here follows this cancel's own stop, which may have used up the time.
	if soon := time.Now().Add(followTime); c.Waited && c.SeenHere && deadline.Before(soon) {
		deadline = soon
	}
	if c.Waited {
		var over func()
		ctx, over = steering.Await(ctx, job.Progress{Job: c.Name, Waiting: "the nodes that hold it", Until: deadline})
		defer over()
	}
	if t.unreachable && !c.Waited {
		return judge.Prove(c, job.Notice{})
	}
	for last := judge.Prove(c, job.Notice{}); ; time.Sleep(proofPoll) {
		notice, err := board.Holders(ctx, t.Request.ID)
		if err == nil && c.At.IsZero() && !notice.Now.IsZero() {
			// The board has read its clock before now, so no answer to this cancel can seem older than it.
			c.At = notice.Now.Add(-time.Since(t.at))
		}
		if err == nil {
			last = judge.Prove(c, notice)
		}
		late := time.Now().After(deadline) || ctx.Err() != nil
		if err != nil && late && ctx.Err() == nil {
			last.Gaps = append(last.Gaps, job.NotAsked.Gap("what other nodes hold could not be read: "+err.Error()))
		}
		if late || err == nil && last.Final {
			return last
		}
	}
}

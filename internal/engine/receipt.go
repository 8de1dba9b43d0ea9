package engine

import (
	"fmt"
	"os"
	"path"
	"slices"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/stop"
)

// receipt verifies one hunt's result, and writes it down.
func (s *stopping) receipt(h *hunt, result stop.Result) job.Receipt {
	r := job.NewReceipt(job.Gone)
	if s.dryRun {
		r.Outcome = job.Planned
	}
	if result.Err != nil {
		r.Lower(job.Unverified, fmt.Sprintf("could not see that %s is gone: %v", h.id, result.Err))
	}
	for _, t := range result.Members {
		if _, spared := h.spared[t.ID]; spared && t.Signal == 0 && s.table.Alive(t.ID) {
			continue // it turned into a shared daemon during the stop
		}
		delete(h.spared, t.ID)
		s.account(&r, h, t)
	}
	if run := h.run; run != nil && run.Ending != nil && run.Ending.Reason == job.ReasonExited && run.Ending.ExitCode > 128 && len(run.Command) > 0 {
		s.noteHandOff(&r, &job.Process{Comm: path.Base(run.Command[0]), Args: run.Command}) // killed before the stop began
	}
	s.diagnoseSurvivors(&r)
	s.noteSpared(&r, h)
	s.noteBlindSpots(&r, h)
	if !s.dryRun && result.Err == nil {
		s.verifyGPU(&r, h, result.VerifyBy)
	}
	r.Jobs = append(r.Jobs, job.Result{ID: h.id, Outcome: r.Outcome})

	h.inner.Wait()
	for _, inner := range h.innerReceipts {
		r.Merge(*inner)
	}
	return r
}

// account files one member as stopped or as a survivor.
func (s *stopping) account(r *job.Receipt, h *hunt, t *stop.Tracked) {
	entry := job.EntryOf(t.Process, h.id)
	s.noteHandOff(r, t.Process)
	if id := t.Marker(); h.run == nil && t.Tag.OfRun() && id.Tag() == t.Tag && id != job.RunID(os.Getenv(job.MarkerVar)) {
		r.Lower(job.Gone, fmt.Sprintf("a part of the run %s was taken, which may restart it; to end the run: quench cancel %[1]s", id.Name()))
	}
	for _, pid := range t.HiddenChildren {
		if id, _ := s.table.Identify(pid); !s.dryRun && s.table.Hidden(pid) && h.spared[id].Process == nil {
			r.Lower(job.Unverified, fmt.Sprintf("pid %d, a child of %s, is hidden by /proc (hidepid) and was not stopped; root can see it: quench cancel --pid %[1]d", pid, describe(t.Process)))
		}
	}
	if s.dryRun || t.Gone || !s.table.Alive(t.ID) {
		r.Stopped = append(r.Stopped, job.Stopped{Entry: entry, Signal: t.Signal, Evidence: t.Evidence})
		return
	}
	survivor := job.Survivor{Entry: entry, Start: t.Start, Evidence: t.Evidence, Reason: "still alive after KILL"}
	switch {
	case t.Refused:
		survivor.Reason = s.refusal(t.PID)
	case h.restarter != 0:
		survivor.Reason = fmt.Sprintf("restarted by pid %d", h.restarter)
	}
	r.Survivors = append(r.Survivors, survivor)
	r.Outcome = job.Survivors
}

// sshNote is no more than a note, since an ssh may as well be a copy or a tunnel.
const sshNote = "the job was running commands on other machines through ssh; --all-nodes or --hostfile stops and verifies it there too"

func withoutSSHNote(notes []string) []string {
	return slices.DeleteFunc(notes, func(note string) bool { return note == sshNote })
}

func (s *stopping) noteHandOff(r *job.Receipt, p *job.Process) {
	if p.Comm == "ssh" && !slices.Contains(p.Args, "-N") {
		r.Lower(job.Gone, sshNote)
	}
	if advice, ok := attribute.HandedOff(p); ok {
		outcome := job.Unverified
		if s.dryRun {
			outcome = job.Planned
		}
		r.Lower(outcome, fmt.Sprintf("%s is only a client: its container runs under a daemon, out of reach. Stop it with: %s", p.Comm, advice))
	}
}

func (s *stopping) noteSpared(r *job.Receipt, h *hunt) {
	for _, spared := range sortedExempt(h.spared) {
		r.Spared = append(r.Spared, job.Spared{Entry: job.EntryOf(spared.Process, h.id), Reason: spared.Reason})
		if h.run == nil {
			continue
		}
		switch spared.Why {
		case job.Shared:
			if r.SharedLeft = true; spared.Reason == attribute.HiddenLeader && !s.dryRun {
				r.Lower(job.Unverified, fmt.Sprintf("pid %d %s; to stop it all the same: quench cancel --include-shared %s", spared.PID, spared.Reason, h.id))
			} else if !attribute.SharedDaemon(spared.Process, h.context.Daemons) {
				r.Sheltered = append(r.Sheltered, spared.ID)
			}
		case job.Caller:
			if !s.dryRun {
				r.Lower(job.Unverified, "this command runs inside "+h.id+", whose supervisor is gone; cancel it again from outside")
			}
		case job.Bystander:
			if h.run.Started.IsZero() {
				r.Lower(job.Unverified, "without the record of "+h.id+", quench cannot tell its later processes from a shared daemon's; "+
					"check those that were spared, or add --include-shared")
			}
		case job.Separate:
		}
	}
}

// noteBlindSpots says what the stop saw but was in no position to settle.
func (s *stopping) noteBlindSpots(r *job.Receipt, h *hunt) {
	if h.restarter != 0 {
		who := fmt.Sprintf("pid %d", h.restarter)
		if p := s.table.Read(h.restarter); p != nil {
			who = fmt.Sprintf("%s (%.120s)", who, p.Command())
		}
		r.Lower(job.Survivors, fmt.Sprintf("%s keeps restarting the job, and is no part of it. Stop it first: quench cancel --pid %d", who, h.restarter))
	}
	if run := h.run; run != nil && run.Ending != nil && !run.Closed && run.Place == s.place && len(run.Layers) > 0 && !slices.ContainsFunc(run.Layers, func(l job.Layer) bool {
		return l != job.LayerMarker && (l != job.LayerSubreaper || s.table.Alive(run.Supervisor))
	}) {
		r.Lower(job.Gone, "only the marker was left to find "+h.id+" by, so an orphan that cleared its environment would be missed; see: quench doctor")
	}
	if h.doubt != nil {
		r.Lower(job.Unverified, fmt.Sprintf("%s has new processes, which were spared since it may have been requeued: %v", h.id, h.doubt))
	}
	others := slices.DeleteFunc(slices.Clone(h.last.Others), func(p *job.Process) bool {
		_, member := h.context.Known[p.ID]
		return member || p.ID == s.self || s.protected(p) != ""
	})
	if len(others) > 0 {
		r.Notes = append(r.Notes, fmt.Sprintf("%d matching process(es) of other users left alone; --user NAME or --user all takes them", len(others)))
	}
	want := h.rule.Interest()
	if h.run != nil || h.lane != nil || len(want.Env)+len(want.Text) == 0 {
		return
	}
	for _, p := range h.unreadable {
		switch {
		case !h.users.Covers(p.UID):
		case p.Opaque:
			// Every login has a few of these, so they cannot fail each stop.
			if !attribute.SharedDaemon(p, nil) && p.Comm != "(sd-pam)" && s.protected(p) == "" {
				r.Notes = append(r.Notes, fmt.Sprintf("%s hides its environment, and was not considered; if it is the job's: quench cancel --pid %d", describe(p), p.PID))
			}
		case !s.dryRun:
			r.Lower(job.Unverified, fmt.Sprintf("%s could not be read, so it may belong to the job; see: quench why %d", describe(p), p.PID))
		}
	}
}

func (e *Engine) refusal(pid int) string {
	owner := "another user"
	if p := e.table.Read(pid); p != nil {
		owner = e.accounts.Name(p.UID)
	}
	return "belongs to " + owner + ": not permitted to signal it"
}

func describe(p *job.Process) string { return fmt.Sprintf("pid %d (%s)", p.PID, p.Comm) }

func merged(receipts []job.Receipt, dryRun bool) job.Receipt {
	all := job.NewReceipt(job.Gone)
	if dryRun {
		all.Outcome = job.Planned
	}
	for _, r := range receipts {
		all.Merge(r)
	}
	return all
}

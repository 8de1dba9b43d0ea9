package diagnose

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/quench-run/quench/internal/host"
	"github.com/quench-run/quench/internal/job"
)

// between is the time between the two looks of a diagnosis. On a busy machine a
// thread may get no turn in that time, and is then given starvedWait more to show what it does.
const between, starvedWait = 200 * time.Millisecond, 2 * time.Second

// Explain diagnoses those of pids that are still there. run is as in Facts.
func Explain(h *host.Host, pids []int, run string) []job.Diagnosis {
	diagnoses := []job.Diagnosis{}
	before := map[int]job.Inspection{}
	for _, pid := range pids {
		if i, ok := h.Processes.Inspect(pid); ok {
			before[pid] = i
		}
	}
	if len(before) == 0 {
		return diagnoses
	}
	again := time.After(between)
	log, logErr := h.Log.Read()
	processes, _ := h.Processes.ReadAll(pids, job.Interest{}) // Without its command line, a process goes by its name.
	<-again
	deadline := time.Now().Add(starvedWait)
	for _, pid := range pids {
		now, ok := h.Processes.Inspect(pid)
		for ok && starved(before[pid], now) && time.Now().Before(deadline) {
			time.Sleep(between)
			now, ok = h.Processes.Inspect(pid)
		}
		if !ok || now.ID != before[pid].ID {
			continue
		}
		p := processes[pid]
		if p == nil {
			p = &job.Process{Comm: now.Comm}
		}
		diagnoses = append(diagnoses, Process(Facts{
			Before: before[pid], Now: now, Command: job.EntryOf(p, "").Command,
			Log: log, LogHidden: logErr != nil && h.UID != 0,
			Permitted: h.Exits.Permitted(pid), Owner: h.Accounts.Name(now.UID), System: pid == 1 || p.Kernel,
			Run: run, Name: func(pid int) string { return nameOf(h, pid) },
		}))
	}
	return diagnoses
}

// ExplainJob diagnoses every member of a job.
func ExplainJob(h *host.Host, j job.Job) []job.Diagnosis {
	var pids []int
	for _, m := range j.Members {
		pids = append(pids, m.PID)
	}
	if j.Owner.Kind == job.KindRun {
		return Explain(h, pids, j.ID)
	}
	return Explain(h, pids, "")
}

func nameOf(h *host.Host, pid int) string {
	if i, ok := h.Processes.Inspect(h.Processes.Leader(pid)); ok { // A tracer is a thread.
		return fmt.Sprintf("pid %d (%s)", i.PID, i.Comm)
	}
	return "a process outside this PID namespace"
}

// Doomed diagnoses those of pids that have had a fatal signal, or are on their way out.
func Doomed(h *host.Host, pids []int) []job.Diagnosis {
	return Explain(h, slices.DeleteFunc(slices.Clone(pids), func(pid int) bool {
		i, ok := h.Processes.Inspect(pid)
		return !ok || !i.Doomed()
	}), "")
}

// Unkillable diagnoses those of these processes that are dying, and that something still holds after patience.
func Unkillable(h *host.Host, processes []*job.Process, patience time.Duration) []job.Diagnosis {
	deadline := time.Now().Add(patience - between)
	var pids []int
	for _, p := range processes {
		if p.Dying && !h.Await(p.ID, time.Until(deadline)) {
			pids = append(pids, p.PID)
		}
	}
	return slices.DeleteFunc(Doomed(h, pids), func(d job.Diagnosis) bool { return !d.Cause.Holds() })
}

// DriverOf asks the driver of an overview's devices about itself, unless it has just failed.
func DriverOf(ctx context.Context, h *host.Host, o job.Overview) job.Driver {
	ctx, cancel := context.WithTimeout(ctx, h.DriverTimeout)
	defer cancel()
	if len(o.Errors) > 0 {
		return h.Devices.Driver(ctx, nil)
	}
	return h.Devices.Driver(ctx, o.Devices)
}

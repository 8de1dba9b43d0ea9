package engine

import (
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/quench-run/quench/internal/diagnose"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/observe/klog"
)

// between is the time between the two looks of a diagnosis.
const between = 200 * time.Millisecond

// Why explains a process, by its PID, or every process of a job.
func (e *Engine) Why(name, user string) ([]job.Diagnosis, error) {
	if pid, err := strconv.ParseUint(name, 10, 31); err == nil {
		if found := e.diagnose([]int{e.table.Leader(int(pid))}, ""); len(found) > 0 {
			return found, nil
		}
		if !slices.Contains(e.RunNames(true), name) {
			return nil, NotFoundError{name, "no process has that PID, so it is gone"}
		}
	}
	j, err := e.show(name, user, surveying{noDevices: true})
	var pids []int
	for _, m := range j.Members {
		pids = append(pids, m.PID)
	}
	run := ""
	if j.Owner.Kind == job.KindRun {
		run = j.ID
	}
	return e.diagnose(pids, run), err
}

// diagnose explains those of pids that are still there. run is as in diagnose.Facts.
func (e *Engine) diagnose(pids []int, run string) []job.Diagnosis {
	diagnoses := []job.Diagnosis{}
	before := map[int]job.Inspection{}
	for _, pid := range pids {
		if i, ok := e.table.Inspect(pid); ok {
			before[pid] = i
		}
	}
	if len(before) == 0 {
		return diagnoses
	}
	again := time.After(between)
	log, logErr := klog.Read(e.runner)
	processes := e.table.ReadAll(pids, job.Interest{})
	<-again
	for _, pid := range pids {
		now, ok := e.table.Inspect(pid)
		if !ok || now.ID != before[pid].ID {
			continue
		}
		p := processes[pid]
		if p == nil {
			p = &job.Process{Comm: now.Comm}
		}
		diagnoses = append(diagnoses, diagnose.Process(diagnose.Facts{
			Before: before[pid], Now: now, Command: job.EntryOf(p, "").Command, Log: log, LogHidden: logErr != nil && e.uid != 0,
			Permitted: e.kernel.Permitted(pid), Owner: e.accounts.Name(now.UID), Name: e.nameOf, Run: run, System: pid == 1 || p.Kernel,
		}))
	}
	return diagnoses
}

func (e *Engine) nameOf(pid int) string {
	if i, ok := e.table.Inspect(e.table.Leader(pid)); ok { // a tracer is a thread
		return fmt.Sprintf("pid %d (%s)", i.PID, i.Comm)
	}
	return "a process outside this PID namespace"
}

// diagnoseSurvivors adds to each survivor of a receipt why it is one.
func (e *Engine) diagnoseSurvivors(r *job.Receipt) {
	var pids []int
	for _, s := range r.Survivors {
		pids = append(pids, s.PID)
	}
	for _, d := range e.diagnose(pids, "") {
		s := &r.Survivors[slices.Index(pids, d.PID)]
		s.Cause, s.Diagnosis = d.Cause, &d
	}
}

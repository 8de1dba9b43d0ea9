package slurm

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/authority"
	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/pattern"
)

// format has no widths, which would cut values short. --json is no
// alternative: with the controller down it prints an empty list and exits 0.
const format = "JobID:|,State:|,SubmitTime:|,StartTime:|,EndTime:|,RestartCnt:|,UserID:|,NodeList:|"

// row is one job of squeue's answer. A time is zero unless it is in the past.
type row struct {
	id, state, uid, nodes     string
	submitted, started, ended time.Time
	restarts                  int
}

// run runs a Slurm client without the variables that would filter its answer.
func (s *Slurm) run(ctx context.Context, args ...string) (child.Result, error) {
	result, err := s.runner.Run(ctx, child.Command{
		Args:  args,
		Unset: []string{"SQUEUE_", "SCONTROL_", "SCANCEL_", "SLURM_CLUSTERS="},
		Env:   []string{"SLURM_TIME_FORMAT=%s"},
	})
	if err == nil {
		err = result.Err(args[0])
	}
	return result, err
}

var (
	errUnknownID   = errors.New("squeue: Invalid job id specified")
	errUnknownUser = errors.New("squeue: Invalid user")
)

// squeue returns a list of jobs in any state, with no header.
func (s *Slurm) squeue(ctx context.Context, args ...string) (string, error) {
	// Without --all, jobs in hidden partitions are left out.
	result, err := s.run(ctx, append([]string{"squeue", "--noheader", "--all", "--states=all"}, args...)...)
	switch said := string(result.Stderr); {
	case strings.Contains(said, "Invalid user"):
		err = errUnknownUser
	case strings.Contains(said, "Invalid job id specified"):
		err = errUnknownID
	case err == nil:
		if said = s.ownErrors(ctx, said); said != "" {
			err = fmt.Errorf("squeue: %.200s", said)
		}
	}
	return string(result.Stdout), err
}

// ownErrors returns the errors that a client has printed though it has exited 0. Every
// client complains of a fault in slurm.conf that it can work around, and that is none.
func (s *Slurm) ownErrors(ctx context.Context, said string) string {
	if !strings.Contains(said, "error") {
		return ""
	}
	other, err := s.run(ctx, "scontrol", "show", "config")
	if err != nil {
		return said
	}
	return errorsBeyond(said, string(other.Stderr))
}

// errorsBeyond returns the lines with an error that one client has printed, and another has not.
func errorsBeyond(said, byOther string) (own string) {
	others := slices.Collect(strings.Lines(byOther))
	for line := range strings.Lines(said) {
		_, text, _ := strings.Cut(line, "error: ")
		if strings.Contains(line, "error") && !slices.Contains(others, "scontrol: error: "+text) {
			own += line
		}
	}
	return own
}

func (s *Slurm) queue(ctx context.Context, ids []string) ([]row, error) {
	// Without --array, a requeued task is folded into the other waiting tasks, and its own id is not shown.
	out, err := s.squeue(ctx, "--array", "--jobs="+strings.Join(ids, ","), "--Format="+format)
	if len(ids) == 1 && errors.Is(err, errUnknownID) {
		return nil, nil // Of several unknown ids it says nothing.
	}
	if err != nil {
		return nil, err
	}
	return parseQueue(out, time.Now())
}

// hasReleasedNodes reports whether a completing job had more nodes than squeue still lists.
func (s *Slurm) hasReleasedNodes(ctx context.Context, id string, rows []row) (bool, error) {
	completing := slices.DeleteFunc(slices.Clone(rows), func(r row) bool { return r.state != "COMPLETING" })
	if len(completing) == 0 {
		return false, nil
	}
	// While the controller's own epilog runs, no node is listed, and the count is that of all.
	if slices.ContainsFunc(completing, func(r row) bool { return r.nodes == "" }) {
		return true, nil
	}
	out, err := s.squeue(ctx, "--jobs="+id, "--Format=State:|,NumNodes:|,tres-alloc:|")
	return showsReleasedNodes(out), err
}

var completingForm = pattern.Lazy(`COMPLETING\s*\|\s*(\d+)\s*\|[^|]*\bnode=(\d+)`)

func showsReleasedNodes(out string) bool {
	differ := func(counts []string) bool { return counts[1] != counts[2] }
	return slices.ContainsFunc(completingForm().FindAllStringSubmatch(out, -1), differ)
}

// past reads a time, which is zero unless it has come.
func past(cell string, now time.Time) time.Time {
	if seconds, err := strconv.ParseInt(cell, 10, 64); err == nil && seconds > 0 && seconds <= now.Unix() {
		return time.Unix(seconds, 0)
	}
	return time.Time{}
}

func parseQueue(text string, now time.Time) (rows []row, err error) {
	for line := range strings.Lines(text) {
		cells := strings.Split(strings.Join(strings.Fields(line), ""), "|")
		if len(cells) != 9 || !authority.IsNumber(cells[0]) {
			return nil, fmt.Errorf("squeue printed %.100q, which is no job", line)
		}
		r := row{
			id:        cells[0],
			state:     cells[1],
			submitted: past(cells[2], now),
			started:   past(cells[3], now),
			ended:     past(cells[4], now),
			uid:       cells[6],
			nodes:     cells[7],
		}
		r.restarts, _ = strconv.Atoi(cells[5]) // unreadable counts as none, which stops nothing
		rows = append(rows, r)
	}
	return slices.Compact(rows), nil // The tasks that have never started share one record.
}

// cluster is the one that the clients here talk to.
type cluster struct {
	name    string
	private bool
}

func (s *Slurm) cluster(ctx context.Context) (c cluster, err error) {
	result, err := s.run(ctx, "scontrol", "show", "config")
	if err != nil {
		return c, err
	}
	c.private = true
	for line := range strings.Lines(string(result.Stdout)) {
		switch key, value, _ := strings.Cut(line, "="); strings.TrimSpace(key) {
		case "ClusterName":
			c.name = strings.TrimSpace(value)
		case "PrivateData":
			c.private = strings.Contains(value, "jobs")
		}
	}
	if c.name == "" {
		return c, errors.New("scontrol did not name its cluster")
	}
	return c, nil
}

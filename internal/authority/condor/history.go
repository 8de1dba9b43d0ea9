package condor

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/authority"
	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
)

// unknownScratch stands for the scratch folder, in the labels of a job that is known from its schedd alone.
const unknownScratch = "(unknown)"

// recentJobs lists the jobs that run on this machine or have lately done so, the queues' word first.
func (c *Condor) recentJobs(ctx context.Context) ([]ad, error) {
	// A history may have millions of jobs. It is read from its end.
	const maxScanned = "2000"
	host, err := os.Hostname()
	if err != nil {
		return nil, err
	}
	short, _, _ := strings.Cut(host, ".")
	here := strconv.Quote("(^|[@,])" + regexp.QuoteMeta(short) + "([.#,]|$)")
	const constraint = `regexp(%s, member(JobUniverse, {%d, %d}) ? GlobalJobId : (RemoteHosts ?: RemoteHost ?: LastRemoteHost), "i")`
	query := []string{
		"-json", "-attributes", moreAttributes,
		"-constraint", fmt.Sprintf(constraint, here, schedulerUniverse, localUniverse),
	}
	ads, err := c.ads(ctx, "condor_q", slices.Concat([]string{"-global", "-allusers"}, query)...)
	if err != nil && !errors.Is(err, errNoSchedd) {
		return nil, err
	}
	// A submit node has the schedd's history, and an execute node the startd's.
	for _, source := range [][]string{nil, {"-startd"}} {
		past, _ := c.ads(ctx, "condor_history", slices.Concat(source, []string{"-scanlimit", maxScanned}, query)...)
		for _, a := range past {
			listed := func(other ad) bool { return other.GlobalID == a.GlobalID }
			if !slices.ContainsFunc(ads, listed) && !a.occupies() {
				ads = append(ads, a)
			}
		}
	}
	return ads, nil
}

// Stints implements job.Historian.
func (c *Condor) Stints(ctx context.Context, id string, _ []int) (stints []job.Stint, err error) {
	ads, err := c.recentJobs(ctx)
	uidOf := map[string]int{}
	for _, a := range ads {
		if a.Started == 0 || id != "" && !standsFor(id, a.id()) {
			continue
		}
		if _, known := uidOf[a.Owner]; !known {
			uidOf[a.Owner] = authority.UIDOf(ctx, c.runner, a.Owner)
		}
		stints = append(stints, a.stint(uidOf[a.Owner]))
	}
	return stints, err
}

// stint describes the job's latest attempt.
func (a ad) stint(uid int) job.Stint {
	s := job.Stint{ID: a.id(), UID: uid, From: time.Unix(int64(a.Started), 0)}
	s.Env = job.Environ(scratchVar + "=" + unknownScratch + "\x00" + wrapperVar + "=" + a.GlobalID + "\x00")
	if a.GPUs != "" {
		s.Env += job.Environ(gpusVar + "=" + strings.ReplaceAll(a.GPUs, "CUDA", "") + "\x00")
	}
	if !a.occupies() {
		s.To = time.Unix(a.left(), 0)
	}
	for _, file := range []string{a.Out, a.Err} {
		if !path.IsAbs(file) {
			file = path.Join(a.Folder, file)
		}
		// A parallel job's ad has this where its submit file has $(Node).
		const nodeNumber = "#pArAlLeLnOdE#"
		for node := range max(1, len(a.slots())) {
			name := strings.ReplaceAll(path.Clean(file), nodeNumber, strconv.Itoa(node))
			s.Outputs = job.Union(s.Outputs, []string{authority.Literal(name)})
		}
	}
	return s
}

// left returns when the job's latest attempt ended. Its status may have changed again since, as when a held job is removed.
func (a ad) left() int64 {
	started := int64(a.Started)
	switch {
	case a.Completed > started:
		return a.Completed
	case a.Vacated > started:
		return a.Vacated
	case a.Duration > 0: // Only a startd's history has this, and its status dates from the job's start.
		return started + int64(math.Ceil(a.Duration))
	// A job that fails and is held has neither date. After a restart of its schedd, Ran counts only the rest.
	case a.Ran > 0 && a.RemoteHost == "" && a.Reconnects == 0:
		return started + int64(a.Ran)
	}
	return a.Entered
}

// Nodes implements job.NodeLister: where the user's latest jobs last ran.
func (c *Condor) Nodes(ctx context.Context, user string) (nodes []string) {
	args := []string{"condor_history", "-limit", "1000", "-af", "LastRemoteHost", "RemoteHosts"}
	if user != "" {
		args = slices.Insert(args, 1, user)
	}
	out, _ := c.runner.Output(ctx, child.Command{Args: args}) // most machines have no HTCondor
	for _, slotName := range slotsIn(string(out)) {
		if slotName != "undefined" {
			nodes = append(nodes, hostOf(slotName))
		}
	}
	return nodes
}

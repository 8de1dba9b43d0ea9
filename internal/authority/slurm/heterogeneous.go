package slurm

import (
	"context"
	"slices"
	"strconv"
	"strings"

	"github.com/quench-run/quench/internal/authority"
	"github.com/quench-run/quench/internal/job"
)

// Each part of a heterogeneous job has an id of its own, and also a name such as 123+1. The first part leads the rest.

// heterogeneousParts returns the name of each part of such a job, which is the only one by which srun enters it.
func (s *Slurm) heterogeneousParts(ctx context.Context, id string) (map[string]string, error) {
	out, err := s.squeue(ctx, "--jobs="+id, "--Format=JobID:|,HetJobID:|,HetJobOffset:|")
	parts := map[string]string{}
	for line := range strings.Lines(out) {
		cells := strings.Split(strings.Join(strings.Fields(line), ""), "|")
		if len(cells) == 4 && ValidID(cells[1]) && authority.IsNumber(cells[2]) {
			parts[cells[0]] = cells[1] + "+" + cells[2]
		}
	}
	return parts, err
}

// namedParts returns the rows that scancel ends for this id. squeue lists all parts, whichever is asked for.
func namedParts(id string, rows []row, parts map[string]string) []row {
	_, offset, isPart := strings.Cut(id, "+")
	if !isPart || offset == "0" {
		return rows
	}
	return slices.DeleteFunc(rows, func(r row) bool { return parts[r.id] != id })
}

// partOnItsNode returns the id of the only part that has a process's node, or "".
// The tasks of all parts have the leader's id as their job's.
func partOnItsNode(env job.Environ, lists func(nodes, node string) bool) (id string) {
	ofPart := func(variable string, offset int) string {
		return env.Get(variable + "_HET_GROUP_" + strconv.Itoa(offset))
	}
	// A job that such a task has submitted inherits these variables.
	if ofPart(idVar, 0) != env.Get(idVar) {
		return ""
	}
	for offset := 0; ValidID(ofPart(idVar, offset)); offset++ {
		if !lists(ofPart("SLURM_JOB_NODELIST", offset), env.Get(nodeVar)) {
			continue
		}
		if id != "" {
			return ""
		}
		id = ofPart(idVar, offset)
	}
	return id
}

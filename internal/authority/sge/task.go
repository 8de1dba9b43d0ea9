package sge

import (
	"strconv"
	"strings"

	"github.com/quench-run/quench/internal/authority"
)

// task is a job, or one task of an array. To Grid Engine, a job that is no array has the task 1.
type task struct{ job, index int }

// parseID reads JOB or JOB.TASK, and reports which of them it is.
func parseID(id string) (t task, indexed, ok bool) {
	number, index, indexed := strings.Cut(id, ".")
	if !indexed {
		index = "1"
	}
	t = task{job: positive(number), index: positive(index)}
	return t, indexed, t.job > 0 && t.index > 0
}

// positive returns 0 for all that is not a number as Grid Engine writes it.
func positive(text string) int {
	if !authority.IsNumber(text) || text[0] == '0' {
		return 0
	}
	n, _ := strconv.Atoi(text)
	return n
}

func (t task) id(inArray bool) string {
	if inArray || t.index != 1 {
		return t.folder()
	}
	return strconv.Itoa(t.job)
}

// folder is the task's name in active_jobs.
func (t task) folder() string { return strconv.Itoa(t.job) + "." + strconv.Itoa(t.index) }

// inRanges reports whether a list such as 1,3-9:2 has n.
func inRanges(list string, n int) bool {
	for item := range strings.SplitSeq(list, ",") {
		bounds, step, _ := strings.Cut(item, ":")
		from, to, _ := strings.Cut(bounds, "-")
		low := positive(from)
		high := max(low, positive(to))
		if low <= n && n <= high && (n-low)%max(1, positive(step)) == 0 {
			return true
		}
	}
	return false
}

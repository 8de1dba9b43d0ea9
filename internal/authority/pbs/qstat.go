package pbs

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/child"
)

// hasFinished is in the remark about a job that only the server's history has.
const hasFinished = "Job has finished"

// attributes are one job's, from qstat -f.
type attributes map[string]string

// status is qstat's answer. Each id gets a listing or a remark of its own, so
// that silence about one is never taken for its absence.
type status struct {
	jobs    []attributes
	remarks []string
}

func (p *PBS) status(ctx context.Context, words []string) (status, error) {
	// Plain -f is the only form that every PBS has and that does not truncate ids.
	args := append([]string{"qstat", "-f"}, words...)
	result, err := p.runner.Run(ctx, child.Command{Args: args, Env: []string{"TZ=UTC", "LC_ALL=C"}})
	if err != nil {
		return status{}, err
	}
	return parseStatus(string(result.Stdout), string(result.Stderr)), nil
}

// describe lists a job, or an array with its subjobs. It turns to the history for the hosts of what has finished.
func (p *PBS) describe(ctx context.Context, id string) (status, error) {
	words := []string{id}
	if strings.Contains(id, "[]") { // An array has no hosts. Its subjobs do, and -t lists them.
		words = []string{"-t", id}
	}
	s, err := p.status(ctx, words)
	if err != nil || !s.needsHistory(id) {
		return s, err
	}
	past, err := p.status(ctx, append([]string{"-x"}, words...))
	if err != nil || len(past.jobs) == 0 { // A server that keeps no history refuses -x.
		return s, err
	}
	return past, nil
}

// needsHistory reports whether the job, or one of its subjobs, has finished.
func (s status) needsHistory(id string) bool {
	_, remark := s.find(id)
	exited := func(a attributes) bool { return a["job_state"] == "X" }
	return strings.Contains(remark, hasFinished) || slices.ContainsFunc(s.jobs, exited)
}

func parseStatus(stdout, stderr string) (s status) {
	s.remarks = strings.Split(strings.TrimSpace(stderr), "\n")
	for line := range strings.Lines(strings.ReplaceAll(stdout, "\n\t", "")) {
		if id, ok := strings.CutPrefix(line, "Job Id:"); ok {
			s.jobs = append(s.jobs, attributes{"id": strings.TrimSpace(id)})
		} else if key, value, ok := strings.Cut(line, " = "); ok && len(s.jobs) > 0 {
			// A later line with the same key comes from a newline in a variable.
			if a, key := s.jobs[len(s.jobs)-1], strings.TrimSpace(key); a[key] == "" {
				a[key] = strings.TrimSpace(value)
			}
		}
	}
	return s
}

func (s status) find(id string) (a attributes, remark string) {
	if i := slices.IndexFunc(s.jobs, func(a attributes) bool { return sameJob(a["id"], id) }); i >= 0 {
		return s.jobs[i], ""
	}
	for _, line := range s.remarks {
		if slices.ContainsFunc(strings.Fields(line), func(word string) bool { return sameJob(word, id) }) {
			return nil, line
		}
	}
	return nil, ""
}

func (s status) lacks(id string) bool {
	a, _ := s.find(id)
	return a == nil
}

func (s status) silence() error {
	if len(s.remarks) > 0 && s.remarks[0] != "" {
		return errors.New(s.remarks[0])
	}
	return errors.New("qstat said nothing about it")
}

func (a attributes) time(keys ...string) time.Time {
	for _, key := range keys {
		if t, err := time.Parse(time.ANSIC, a[key]); err == nil {
			return t
		}
	}
	return time.Time{}
}

// occupies reports whether the job has processes on its nodes now.
func (a attributes) occupies() bool { return slices.Contains([]string{"R", "S", "U"}, a["job_state"]) }

// hosts returns the nodes on which the job runs.
func (a attributes) hosts() (hosts []string) {
	for chunk := range strings.FieldsFuncSeq(a["exec_host"], func(r rune) bool { return r == '+' }) {
		host, _, _ := strings.Cut(strings.Replace(chunk, ":", "/", 1), "/")
		hosts = append(hosts, host)
	}
	return hosts
}

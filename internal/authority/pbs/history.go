package pbs

import (
	"cmp"
	"context"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/quench-run/quench/internal/authority"
	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
)

// maxFinished is how many of the latest finished jobs are looked up. A server may remember weeks of them.
const maxFinished = 200

// Stints implements job.Historian. It knows a finished job only where the server has job_history_enable.
func (p *PBS) Stints(ctx context.Context, id string, uids []int) ([]job.Stint, error) {
	s, err := p.jobsOf(ctx, id, uids)
	if err != nil {
		return nil, err
	}
	var stints []job.Stint
	uidOf := map[string]int{}
	for _, a := range s.jobs {
		if _, known := uidOf[a.user()]; !known {
			uidOf[a.user()] = authority.UIDOf(ctx, p.runner, a.user())
		}
		if stint, ran := a.stint(uidOf[a.user()]); ran {
			stints = append(stints, stint)
		}
	}
	return stints, nil
}

// jobsOf lists the job with this id or, without one, all running and the latest finished jobs of these users.
func (p *PBS) jobsOf(ctx context.Context, id string, uids []int) (status, error) {
	if validID(id) {
		return p.describe(ctx, id)
	}
	var names []string
	for _, uid := range uids {
		names = append(names, p.words(ctx, "id", "-un", strconv.Itoa(uid))...)
	}
	if len(names) == 0 {
		return status{}, nil
	}
	users := strings.Join(names, ",")
	// No running job may be left out, since it may share an output file with a finished one.
	out, err := p.runner.Output(ctx, child.Command{Args: []string{"qselect", "-T", "-u", users, "-s", "RSUE"}})
	if err != nil {
		return status{}, err
	}
	running := selected(strings.Fields(string(out)))
	finished := selected(p.words(ctx, "qselect", "-T", "-u", users, "-H")) // This fails where there is no history.
	finished = finished[max(0, len(finished)-maxFinished):]
	var s status
	switch {
	case len(finished) > 0:
		s, err = p.status(ctx, slices.Concat([]string{"-x"}, running, finished))
	case len(running) > 0:
		s, err = p.status(ctx, running)
	}
	if err == nil && slices.ContainsFunc(running, s.lacks) {
		return status{}, s.silence()
	}
	return s, err
}

// selected returns the ids in qselect's answer, without the server that a moved job has gone to.
func selected(words []string) (ids []string) {
	for _, word := range words {
		if id, _, _ := strings.Cut(word, "@"); validID(id) {
			ids = append(ids, id)
		}
	}
	return ids
}

// words returns what a command prints, or nothing if it fails.
func (p *PBS) words(ctx context.Context, args ...string) []string {
	out, err := p.runner.Output(ctx, child.Command{Args: args})
	if err != nil {
		return nil
	}
	return strings.Fields(string(out))
}

// user is the account under which the job runs.
func (a attributes) user() string {
	owner, _, _ := strings.Cut(a["Job_Owner"], "@")
	return cmp.Or(a["euser"], owner)
}

// stint describes the job's latest attempt, if it has had one.
func (a attributes) stint(uid int) (job.Stint, bool) {
	s := job.Stint{
		ID: a["id"], UID: uid, From: a.time("stime", "start_time"),
		Env:     job.Environ(idVar + "=" + a["id"] + "\x00" + cookieVar + "=" + unknownCookie + "\x00"),
		Outputs: slices.Concat(a.outputs("o", "Output_Path"), a.outputs("e", "Error_Path")),
		Nodes:   strings.Join(job.Union(nil, a.hosts()), ","),
	}
	if !a.occupies() && a["job_state"] != "E" {
		s.To = a.time("obittime", "comp_time", "mtime")
	}
	return s, !s.From.IsZero() && s.Nodes != "" && uid != job.NoUID
}

// outputs returns the files outside the spool to which PBS may have led one stream, "o" or "e", as patterns.
func (a attributes) outputs(stream, key string) (patterns []string) {
	kept := a["Keep_Files"]
	number, _, _ := strings.Cut(a["id"], ".")
	// The default name ends in .o45, and in .o45.2 for a subjob.
	suffix := "." + stream + strings.NewReplacer("[", ".", "]", "").Replace(number)
	// Without direct write, PBS only copies to a name that the user has chosen, and anything may have that open.
	_, final, _ := strings.Cut(a[key], ":")
	direct := strings.Contains(kept, stream) && strings.Contains(kept, "d")
	if path.IsAbs(final) && (direct || strings.HasSuffix(final, suffix)) {
		patterns = append(patterns, authority.Literal(final))
	}
	if strings.Contains(kept, stream) && path.IsAbs(a["jobdir"]) {
		patterns = append(patterns, authority.Literal(path.Join(a["jobdir"], a["Job_Name"]+suffix)))
	}
	return patterns
}

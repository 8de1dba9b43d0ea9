package engine

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/authority/rows"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/records"
)

// active reports whether a run has processes here, or is ours to conclude.
func (e *Engine) active(v *sighted, snapshot *job.Snapshot) bool {
	unconcluded := v.recorded && !v.run.Closed && !judge.Elsewhere(v.run, e.place)
	return unconcluded || len(v.keepers()) > 0 || !e.runJob(v, snapshot).Empty()
}

// runsNamed returns the runs that a name or id means: those that are active
// here; else one that lives on another host; else the last to have had it.
func (e *Engine) runsNamed(name string, users job.Users) ([]*sighted, *job.Snapshot, error) {
	runs, snapshot, err := e.findRuns(records.Query{Name: name, Closed: true})
	if err != nil {
		return nil, nil, err
	}
	// An id is unique, so it needs no --user.
	users.All = users.All || strings.Contains(name, "@")
	var active, past []*sighted
	var stranger *sighted
	for _, v := range runs {
		switch {
		case !users.Covers(v.run.UID):
			stranger = v
		case e.active(v, snapshot):
			active = append(active, v)
		default:
			past = append(past, v)
		}
	}
	if len(active) > 0 {
		return active, snapshot, nil
	}
	if v := e.onOtherHosts(records.Query{Name: name}); v != nil {
		return []*sighted{v}, snapshot, nil
	}
	if len(past) > 0 && (stranger == nil || e.uid != 0 || !e.active(stranger, snapshot)) {
		return []*sighted{slices.MaxFunc(past, func(a, b *sighted) int { return a.run.Started.Compare(b.run.Started) })}, snapshot, nil
	}
	if stranger != nil {
		owner := e.accounts.Name(stranger.run.UID)
		return nil, nil, NotFoundError{name, fmt.Sprintf("%s has a run of that name, which root selects with --user %[1]s", owner)}
	}
	if v := e.onOtherHosts(records.Query{Name: name, Closed: true}); v != nil {
		return []*sighted{v}, snapshot, nil
	}
	return nil, nil, NotFoundError{name, e.suggest(name)}
}

// onOtherHosts returns a run that another host has recorded in a shared folder.
func (e *Engine) onOtherHosts(q records.Query) *sighted {
	stores, _ := e.store.OtherHosts() // this host's folder has been warned about
	for _, store := range stores {
		if runs, _ := store.List(q); len(runs) > 0 {
			run := runs[len(runs)-1]
			return &sighted{run: e.sanitised(run), recorded: true, tag: run.ID.Tag(), store: store}
		}
	}
	return nil
}

// RunNames returns the names of the caller's recorded runs.
func (e *Engine) RunNames(ended bool) []string {
	ids, _ := e.store.Index(records.Query{Closed: ended}) // these are only suggestions
	names := make([]string, len(ids))
	for i, id := range ids {
		names[i] = id.Name()
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// OwnedIDs returns the ids of the tables' and schedulers' jobs that have
// processes here, without asking about them.
func (e *Engine) OwnedIDs() (ids []string) {
	snapshot, err := e.table.Scan(e.lanesInterest())
	if err != nil {
		return nil // these are only suggestions
	}
	for _, l := range e.lanes {
		for _, subject := range l.subjects(snapshot) {
			ids = append(ids, subject.Owner.String())
		}
	}
	return ids
}

func (e *Engine) suggest(name string) string {
	const most, nearby = 3, 2
	if strings.HasPrefix(name, string(rows.Kind)+":") && !slices.ContainsFunc(e.lanes, func(l *lane) bool { return l.table != nil }) {
		return "a row's job is found only with its --db, --table and --match, or with them in config.toml"
	}
	if owned := slices.DeleteFunc(e.OwnedIDs(), func(id string) bool {
		own := id[strings.LastIndexAny(id, ":/")+1:]
		return own != name && !strings.HasPrefix(own, name+".")
	}); len(owned) > 0 {
		return "did you mean " + strings.Join(owned[:min(most, len(owned))], ", ") + "?"
	}
	if p := e.numbered(name); p != nil {
		return fmt.Sprintf("for the process with that number (%s), use --pid %s", p.Comm, name)
	}
	lower := strings.ToLower(name[:min(len(name), job.MaxNameLength)])
	score := func(other string) int { return editDistance(lower, strings.ToLower(other)) }
	near := slices.DeleteFunc(e.RunNames(true), func(other string) bool {
		return !strings.Contains(strings.ToLower(other), lower) && score(other) > min(nearby, len(lower)/2)
	})
	if len(near) == 0 {
		return "`quench ls -a` lists them all"
	}
	slices.SortStableFunc(near, func(a, b string) int { return cmp.Compare(score(a), score(b)) })
	return "did you mean " + strings.Join(near[:min(most, len(near))], ", ") + "?"
}

// numbered returns the process whose PID is name, or nil.
func (e *Engine) numbered(name string) *job.Process {
	if pid, ok := parsePIDJob("pid:" + name); ok {
		return e.table.Read(pid)
	}
	return nil
}

func editDistance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0] = i + 1
		for j := range len(b) {
			cost := 1
			if a[i] == b[j] {
				cost = 0
			}
			diagonal, row[j+1] = row[j+1], min(row[j+1]+1, row[j]+1, diagonal+cost)
		}
	}
	return row[len(b)]
}

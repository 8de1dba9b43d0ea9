package rows

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/claims"
	"github.com/quench-run/quench/internal/job"
)

const (
	byClaim = "claim"
	// idSeparator joins the parts of an id that several variables make up.
	idSeparator = "/"
)

// matcher is how a process names its row. With none of these, it does so by the name of its run.
type matcher struct {
	// envKeys make up the id, and required are the entries that the environment must have too.
	envKeys, required []string
	argFlag           string
	// claims means that those with claimKey count. It may be empty.
	claims   bool
	claimKey string
	// programs are the base names that --program lists.
	programs []string
}

func (t *Table) parseMatch() error {
	for _, term := range slices.Concat([]string{cmp.Or(t.Match, "name")}, t.AlsoMatch) {
		kind, value, _ := strings.Cut(term, ":")
		key, wanted, isFilter := strings.Cut(value, "=")
		switch {
		case kind != "env" && len(t.AlsoMatch) > 0:
			return errors.New("only --match env: can be repeated")
		case term == "name" || term == "name:":
		case term == byClaim:
			t.claims = true
		case kind == byClaim:
			if err := claims.CheckKey(value); err != nil {
				return err
			}
			t.claims = true
			t.claimKey = value
		case kind == "env" && key != "" && !isFilter:
			t.envKeys = append(t.envKeys, key)
		case kind == "env" && key != "" && wanted != "" && len(t.AlsoMatch) > 0:
			t.required = append(t.required, value)
		case kind == "arg" && value != "" && t.Program == "":
			return errors.New("--match arg: needs --program, or it would also stop a plot of the same run")
		case kind == "arg" && value != "":
			t.argFlag = value
		default:
			return fmt.Errorf("--match %q is none of: name, env:KEY, arg:FLAG, claim, claim:KEY", term)
		}
	}
	// These applications also set their ids inside a process that is running already.
	t.claims = t.claims || t.Preset != "" && len(t.envKeys) > 0
	if t.Program != "" {
		for program := range strings.SplitSeq(t.Program, ",") {
			t.programs = append(t.programs, path.Base(strings.TrimSpace(program)))
		}
		slices.Sort(t.programs)
	}
	columns := len(idColumns(t.Table))
	switch {
	case len(t.required) > 0 && len(t.envKeys) == 0:
		return errors.New("one --match env:KEY must be without a value, to give the row's id")
	case len(t.envKeys) > 1 && columns != len(t.envKeys) && t.Query+t.StatusCommand == "":
		const text = "%d variables make up the id, so --id-column needs as many columns, separated by commas"
		return fmt.Errorf(text, len(t.envKeys))
	}
	return nil
}

// byName reports whether the jobs are quench runs that are named after their rows.
func (t *Table) byName() bool { return len(t.envKeys) == 0 && t.argFlag == "" && !t.claims }

// describeMatch is the match as the user has typed it.
func (t *Table) describeMatch() string {
	match := strings.Join(slices.Concat([]string{cmp.Or(t.Match, "name")}, t.AlsoMatch), " --match ")
	if t.Program != "" {
		match += " --program " + strings.Join(t.programs, ",")
	}
	return match
}

// Interest implements job.Authority.
func (t *Table) Interest() (want job.Interest) {
	switch {
	case len(t.envKeys) > 0:
		want = job.Interest{Env: []string{t.envKeys[0] + "="}, ContainerEnv: true}
	case t.argFlag != "":
		want = job.Interest{Text: []string{t.argFlag}}
	}
	for _, c := range t.allClaims() {
		if !c.Released {
			want.PIDs = append(want.PIDs, c.Process.PID)
		}
	}
	return want
}

// idIn returns the id in a process's variables, or "".
func (m matcher) idIn(env job.Environ) string {
	var parts []string
	for _, key := range m.envKeys {
		parts = append(parts, env.Get(key))
	}
	lacks := func(entry string) bool {
		key, value, _ := strings.Cut(entry, "=")
		return env.Get(key) != value
	}
	if slices.Contains(parts, "") || slices.ContainsFunc(m.required, lacks) {
		return ""
	}
	return strings.Join(parts, idSeparator)
}

// idGivenBy returns the id that an engine's client gives to its container, or "".
func (m matcher) idGivenBy(client *job.Process) string {
	given := attribute.GivenToContainer(client)
	if given == "" {
		return ""
	}
	return m.idIn(given + client.Env)
}

// keyIn returns the row that some variables name, or the zero Key.
func (t *Table) keyIn(env job.Environ) job.Key {
	if id := t.idIn(env); id != "" {
		return t.Traits().KeyOf(id)
	}
	return job.Key{}
}

// Recognise implements job.Authority.
func (t *Table) Recognise(snapshot *job.Snapshot) map[int]job.Recognition {
	found, traits := map[int]job.Recognition{}, t.Traits()
	latest := map[int]claims.Claim{}
	for _, c := range t.allClaims() {
		if p := snapshot.Get(c.Process.PID); p != nil && c.IsOf(p) && c.After(latest[p.PID].Tenure) {
			latest[p.PID] = c
		}
	}
	claimed, idle := map[int]claims.Claim{}, map[int]job.Recognition{}
	for pid, c := range latest {
		switch {
		case t.isAnothers(c):
			idle[pid] = job.Recognition{Nameless: true, Elsewhere: c.Tenure}
		case c.Released:
			idle[pid] = job.Idle(c.Tenure)
		default:
			claimed[pid] = c
		}
	}
	for _, p := range snapshot.Processes {
		id, evidence := t.idIn(p.Env), job.ByMarker
		if t.argFlag != "" {
			id, _ = job.FlagValue(p.Args, t.argFlag)
			evidence = job.ByArgument
		}
		claim, given := claimed[p.PID], t.idGivenBy(p)
		switch claimer := claimerAbove(p, snapshot, claimed); {
		case claim.ID != "":
			id = claim.ID
			evidence = job.ByClaim
		// Such a client would pass another row's signal on to its container.
		case given != "" && traits.KeyOf(given) != traits.KeyOf(id):
			found[p.PID] = job.Recognition{Key: traits.KeyOf(given)}
			continue
		case claimer != nil && t.idIn(claimer.Env) == id:
			continue // It has only inherited the variable, and goes with the claim.
		}
		switch {
		case id == "":
		case t.Program == "" || t.Runs(p):
			found[p.PID] = job.Recognition{Key: traits.KeyOf(id), Evidence: []job.Evidence{evidence}, Claimed: claim.Tenure}
		default: // This is not enough to be the job, but enough to be no other's.
			found[p.PID] = job.Recognition{Key: traits.KeyOf(id)}
		}
	}
	if t.Program != "" {
		addRelaunchers(snapshot, found)
	}
	attribute.ReassignKeepers(snapshot, found, t.keyIn)
	for pid, r := range idle {
		if _, recognised := found[pid]; !recognised {
			found[pid] = r
		}
	}
	return found
}

// addRelaunchers lets a launcher match with its worker, if it has the same id and would start that worker again.
func addRelaunchers(snapshot *job.Snapshot, found map[int]job.Recognition) {
	for _, p := range snapshot.Processes {
		worker := found[p.PID]
		if len(worker.Evidence) == 0 {
			continue
		}
		launcher := attribute.Relauncher(p, snapshot)
		for launcher != nil && found[launcher.PID].Key == worker.Key {
			its := found[launcher.PID]
			its.Evidence = worker.Evidence
			found[launcher.PID] = its
			launcher = attribute.Relauncher(launcher, snapshot)
		}
	}
}

// claimerAbove returns p's nearest ancestor that has a claim, or nil.
func claimerAbove(p *job.Process, snapshot *job.Snapshot, claimed map[int]claims.Claim) *job.Process {
	for p = snapshot.Parent(p); p != nil && len(claimed) > 0; p = snapshot.Parent(p) {
		if claimed[p.PID].ID != "" {
			return p
		}
	}
	return nil
}

// Runs implements job.Matcher. It reports whether p's executable, or the script that it interprets, is a listed one.
func (t *Table) Runs(p *job.Process) bool {
	// One name may have a comma in it.
	return slices.ContainsFunc(t.programs, p.Runs) || t.Program != "" && p.Runs(path.Base(t.Program))
}

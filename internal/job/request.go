package job

import (
	"errors"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"
)

// Selection says which jobs a command is about.
type Selection struct {
	// Jobs are names and ids.
	Jobs []string `json:"jobs,omitempty"`
	PIDs []int    `json:"pids,omitempty"`
	// Env is KEY or KEY=VALUE. A process must have each of AlsoEnv too.
	Env     *string  `json:"env,omitempty"`
	AlsoEnv []string `json:"also_env,omitempty"`
	GID     *int     `json:"gid,omitempty"`
	Account *string  `json:"account,omitempty"`
	GPU     *string  `json:"gpu,omitempty"`
	// Text is a substring of the command line, and Ezpz all that ezpz launched.
	Text     *string  `json:"text,omitempty"`
	Ezpz     bool     `json:"ezpz,omitempty"`
	All      bool     `json:"all,omitempty"`
	Patterns Patterns `json:"patterns,omitempty"`
	// User is whose jobs: a name, a UID, "all", or "" for the caller.
	User string `json:"user,omitempty"`
	Narrowing
}

// Broad reports whether the selection may take jobs that the user did not name.
func (s Selection) Broad() bool { return s.broadCount() > 0 }

func (s Selection) broadCount() (n int) {
	selectors := []bool{
		s.Env != nil, s.GID != nil, s.Account != nil, s.GPU != nil, s.Text != nil, s.Ezpz, s.All, len(s.Patterns) > 0,
	}
	for _, given := range selectors {
		if given {
			n++
		}
	}
	return n
}

// IsText reports whether JSON can carry the selection, which it does only for valid UTF-8.
func (s Selection) IsText() bool {
	texts := slices.Concat(s.Jobs, s.AlsoEnv)
	for _, text := range []*string{s.Env, s.Text} {
		if text != nil {
			texts = append(texts, *text)
		}
	}
	return utf8.ValidString(strings.Join(texts, " "))
}

// Check refuses a selection that is empty, ambiguous or far too wide.
func (s Selection) Check() error {
	named := len(s.Jobs)+len(s.PIDs) > 0
	var problem string
	switch {
	case !named && !s.Broad():
		problem = "nothing is selected: give a name from `quench ls`, " +
			"or one of --pid, --env, --gid, --account, --gpu, --all"
	case s.broadCount() > 1 || named && s.Broad():
		problem = "give names and PIDs, or patterns, or exactly one of --env, --gid, --account, --gpu, --all"
	case named && s.Narrows():
		problem = "--older-than and --idle narrow a selection such as --gpu or --all, and not names or PIDs"
	case slices.Contains(s.Jobs, ""):
		problem = "a job's name is empty"
	case slices.ContainsFunc(s.PIDs, func(pid int) bool { return pid <= 1 }):
		problem = "--pid must be above 1"
	case s.Env != nil && hasEmptyPart(*s.Env) || slices.ContainsFunc(s.AlsoEnv, hasEmptyPart):
		problem = "--env takes KEY or KEY=VALUE, and neither may be empty"
	case s.Text != nil && strings.TrimSpace(*s.Text) == "":
		problem = "STRING is empty, and would match everything; " +
			"give a part of the command line, or none for what ezpz launched"
	case s.GID != nil && *s.GID <= 0:
		problem = "--gid must be above 0"
	case s.Account != nil && *s.Account == "" || s.GPU != nil && *s.GPU == "":
		problem = "--account and --gpu cannot be empty"
	default:
		return s.Patterns.Check()
	}
	return Usage(errors.New(problem))
}

func hasEmptyPart(variable string) bool {
	key, value, hasValue := strings.Cut(variable, "=")
	return key == "" || hasValue && value == ""
}

// Launched is the id of the job that Selection.Ezpz selects.
const Launched = "ezpz:launch"

// PIDJob is the id of the job that is one process with its descendants.
func PIDJob(pid int) string { return "pid:" + strconv.Itoa(pid) }

// ParsePIDJob is the inverse of PIDJob.
func ParsePIDJob(id string) (pid int, ok bool) {
	text, prefixed := strings.CutPrefix(id, "pid:")
	number, err := strconv.ParseUint(text, 10, 31)
	return int(number), prefixed && err == nil && number > 1
}

// CancelRequest is a cancel, as typed or as sent to another node.
type CancelRequest struct {
	Selection
	Override Override `json:"override"`
	DryRun   bool     `json:"dry_run,omitempty"`
	// Only, unless nil, is the plan that the user agreed to.
	Only Consent `json:"only"`
	// InFleet means that other nodes get the same request.
	InFleet bool `json:"in_fleet,omitempty"`
	// RanksOnly means that the run's own keeper asks, and will do the teardown.
	RanksOnly bool `json:"ranks_only,omitempty"`
	// Rows means that Jobs are ids in the table that the command line names.
	Rows bool `json:"rows,omitempty"`
	// Follower means that another node updates the row, or tells the scheduler.
	Follower bool `json:"follower,omitempty"`
	// Wait is how long to wait for the nodes that have announced a row's job.
	Wait time.Duration `json:"-"`
}

// SweepRequest is a sweep, as typed or as sent to another node.
type SweepRequest struct {
	// User is as in ListRequest.
	User     string   `json:"user,omitempty"`
	Override Override `json:"override"`
	DryRun   bool     `json:"dry_run,omitempty"`
	// Only is as in CancelRequest.
	Only Consent `json:"only"`
	// Declared, if set, is the one job to sweep, on the caller's word that it has ended.
	Declared string `json:"declared,omitempty"`
	// CheckGPUs also fails the sweep over GPU memory that has leaked, whoever's it was.
	CheckGPUs bool `json:"check_gpus,omitempty"`
	// MaxStops, unless zero, is how many jobs are too many to be a coincidence.
	MaxStops int `json:"max_stops,omitempty"`
}

// ListRequest says which jobs to list.
type ListRequest struct {
	// Ended adds the runs that are over.
	Ended bool `json:"ended,omitempty"`
	// Patterns, if there are any, leave only the runs that they select.
	Patterns Patterns `json:"patterns,omitempty"`
	// User is as in Selection, except that root sees everyone by default.
	User string `json:"user,omitempty"`
	Narrowing
}

// Repeatable reports whether a second cancel can take only what the first has, and signals none of it twice.
// That holds for the ids of runs. A name, a PID or a row's id may have passed to another job meanwhile.
func (r CancelRequest) Repeatable() bool {
	mayPassOn := func(name string) bool { return !RunID(name).Valid() }
	return len(r.Jobs) > 0 && len(r.PIDs) == 0 && !r.Rows && !slices.ContainsFunc(r.Jobs, mayPassOn)
}

// Runs returns patterns for the runs that a cancel takes whole, if their names tell.
func (r CancelRequest) Runs() Patterns {
	switch {
	case r.Narrows():
		return nil
	case r.All:
		return Patterns{"*"}
	}
	ofAnotherOwner := func(name string) bool { return strings.Contains(name, ":") }
	return slices.DeleteFunc(slices.Concat(r.Patterns, r.Jobs), ofAnotherOwner)
}

package job

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// Launcher is a daemon that starts jobs, and gives each the environment of
// whoever submitted it.
type Launcher struct {
	Kind Kind
	// Daemon is the name of the process that is the parent of each job.
	Daemon string
	// Variable tells its jobs apart.
	Variable string
	// ScriptVariable, if set, has the value Epilog in a script that it runs with a job's variables.
	ScriptVariable, Epilog string
}

// windowVariables are set by tmux and screen in each of their windows.
func windowVariables() []string { return []string{"TMUX", "STY"} }

// WindowOf returns the PIDs of the tmux and screen servers that an environment names.
func WindowOf(env Environ) (servers []int) {
	if env.Get("TMUX") == "" && env.Get("STY") == "" {
		return nil
	}
	// TMUX is "socket,pid,session", and STY is "pid.terminal.host".
	tmux := strings.Split(env.Get("TMUX"), ",")
	screen, _, _ := strings.Cut(env.Get("STY"), ".")
	for _, text := range []string{tmux[max(len(tmux)-2, 0)], screen} {
		if pid, err := strconv.Atoi(text); err == nil && pid > 1 {
			servers = append(servers, pid)
		}
	}
	return servers
}

// Origin says in which scheduler's job and in which window a run began, so that
// a process in another one can be told from the run's own. It is the run's id
// followed by "+VARIABLE:hash" for each such variable that was set. It has no
// comma or space, which schedulers mangle. The zero Origin is unknown.
type Origin string

// NewOrigin returns the origin of a run that begins in this environment.
func NewOrigin(id RunID, getenv func(string) string, launchers []Launcher) Origin {
	variables := windowVariables()
	for _, l := range launchers {
		variables = append(variables, l.Variable)
		if l.ScriptVariable != "" { // A job that an epilog has submitted inherits it.
			variables = append(variables, l.ScriptVariable)
		}
	}
	parts := []string{string(id)}
	for _, variable := range variables {
		if value := getenv(variable); value != "" {
			parts = append(parts, originPart(variable, value))
		}
	}
	return Origin(strings.Join(parts, "+"))
}

func originPart(variable, value string) string {
	return fmt.Sprintf("%s:%08x", variable, hashBits(value, 32))
}

// Run is the id of the run whose origin it is.
func (o Origin) Run() RunID {
	id, _, _ := strings.Cut(string(o), "+")
	return RunID(id)
}

// SameWindowAndJob reports whether two runs began in the same window and scheduler's job.
func (o Origin) SameWindowAndJob(other Origin) bool {
	return strings.TrimPrefix(string(o), string(o.Run())) == strings.TrimPrefix(string(other), string(other.Run()))
}

// Differs reports whether env has a value of this variable that the run did not begin with.
func (o Origin) Differs(env Environ, variable string) bool {
	value := env.Get(variable)
	return o != "" && value != "" && !slices.Contains(strings.Split(string(o), "+"), originPart(variable, value))
}

// InAnotherWindow reports whether env is that of a tmux or screen window in which the run did not begin.
func (o Origin) InAnotherWindow(env Environ) bool {
	return slices.ContainsFunc(windowVariables(), func(variable string) bool { return o.Differs(env, variable) })
}

// Handover is what a job has left with the shared daemons that were spared when
// it ended. Such a daemon gives the job's labels to whatever it starts later.
type Handover struct {
	// SparedAt is when they were spared, in ticks since boot.
	SparedAt uint64 `json:"spared_at_ticks,omitempty"`
	// Sheltered ran beneath them then, and stay spared if they leave them.
	Sheltered []ID `json:"sheltered,omitempty"`
	Daemons   []ID `json:"spared_daemons,omitempty"`
	// Reached is one more than the latest attempt that a stop has seen, by a Retrier's numbers; or 0.
	// The daemons cannot hand on the labels of that attempt, even if they have overwritten their own.
	Reached int `json:"attempt_reached,omitempty"`
	// Guessed means that the true time is lost, and SparedAt is the earliest that it could be.
	Guessed bool `json:"-"`
}

// Only returns the part that is about those sheltered processes which keep accepts, and the services among
// them. Only a service is both a daemon and sheltered.
func (h Handover) Only(keep func(ID) bool) (kept Handover) {
	for _, id := range h.Sheltered {
		if !keep(id) {
			continue
		}
		kept.Sheltered = append(kept.Sheltered, id)
		if slices.Contains(h.Daemons, id) {
			kept.Daemons = append(kept.Daemons, id)
		}
	}
	return kept
}

// Services is Only, and keeps the time if a service is among those.
func (h Handover) Services(keep func(ID) bool) Handover {
	kept := h.Only(keep)
	if len(kept.Daemons) > 0 {
		kept.SparedAt = h.SparedAt
		kept.Reached = h.Reached
	}
	return kept
}

// With adds a later stop's handover.
func (h Handover) With(later Handover) Handover {
	return Handover{
		SparedAt:  max(h.SparedAt, later.SparedAt),
		Sheltered: Union(h.Sheltered, later.Sheltered),
		Daemons:   Union(h.Daemons, later.Daemons),
		Reached:   max(h.Reached, later.Reached),
		Guessed:   h.Guessed,
	}
}

// Then is With for a stop that began with h. The job has not run since h's time, so that time
// stands. A later one would pass what the daemons have started meanwhile for the job's own.
func (h Handover) Then(later Handover) Handover {
	joined := h.With(later)
	if h.SparedAt != 0 && !h.Guessed {
		joined.SparedAt = h.SparedAt
	}
	return joined
}

package job

import (
	"cmp"
	"time"
	"unicode/utf8"
)

// Exit codes of `quench run` that are not the job's own.
const (
	ExitStopped       = 124 // a time limit, a stall or an error line
	ExitFailed        = 125 // quench failed, or the job left something behind
	ExitCannotExecute = 126
	ExitNotFound      = 127
	ExitCancelled     = 143
)

// Reason is why a run ended. Teardowns get it as QUENCH_REASON.
type Reason string

// The reasons.
const (
	ReasonExited         Reason = "exited"
	ReasonCancelled      Reason = "cancelled"
	ReasonSignalled      Reason = "signalled"
	ReasonTimeLimit      Reason = "time-limit"
	ReasonSupervisorLost Reason = "supervisor-lost"
	ReasonStalled        Reason = "stalled"
	ReasonMatched        Reason = "matched"
	ReasonReplaced       Reason = "replaced"
	ReasonDone           Reason = "done"
)

// Restartable reports whether the job failed by itself, rather than being told to end.
func (r Reason) Restartable() bool {
	return r == ReasonExited || r == ReasonStalled || r == ReasonMatched
}

// Layer is one way of tracking a run's processes.
type Layer string

// The layers.
const (
	LayerCgroup    Layer = "cgroup"
	LayerSubreaper Layer = "subreaper"
	LayerTag       Layer = "tag"
	LayerMarker    Layer = "marker"
	LayerGID       Layer = "gid"
	LayerAccount   Layer = "account"
)

// TeardownState is how far a teardown has come.
type TeardownState string

// The states of a teardown.
const (
	TeardownPending     TeardownState = "pending"
	TeardownRunning     TeardownState = "running"
	TeardownDone        TeardownState = "done"
	TeardownFailed      TeardownState = "failed"
	TeardownTimedOut    TeardownState = "timed-out"
	TeardownInterrupted TeardownState = "interrupted"
)

// DefaultTeardownTimeout limits a teardown that was given no limit.
const DefaultTeardownTimeout = 5 * time.Minute

// Teardown is the command that follows a job, and what became of it.
type Teardown struct {
	Command  string        `json:"command"`
	Timeout  time.Duration `json:"timeout_ns"`
	State    TeardownState `json:"state"`
	ExitCode *int          `json:"exit_code"`
	// CutShort means that the user has interrupted it.
	CutShort bool `json:"cut_short,omitempty"`
	// Exact is set if the command or its folder is not UTF-8, which a JSON string would alter.
	Exact *Exact `json:"exact,omitempty"`
}

// Exact is a command and its folder, byte for byte.
type Exact struct {
	Command []byte `json:"command"`
	Dir     []byte `json:"dir"`
}

// In returns the teardown, fit to be stored for a run in dir.
func (t *Teardown) In(dir string) *Teardown {
	if t == nil || utf8.ValidString(t.Command) && utf8.ValidString(dir) {
		return t
	}
	exact := *t
	exact.Exact = &Exact{Command: []byte(t.Command), Dir: []byte(dir)}
	return &exact
}

// Reached returns the teardown in another state.
func (t Teardown) Reached(state TeardownState, exitCode *int) Teardown {
	t.State = state
	t.ExitCode = exitCode
	return t
}

// Place is where PIDs and start times mean what a record says they mean.
type Place struct {
	Host         string `json:"host"`
	Boot         string `json:"boot_id"`
	PIDNamespace uint64 `json:"pid_namespace"`
}

// Ending is why a run is being stopped, or was.
type Ending struct {
	Reason   Reason    `json:"reason"`
	ExitCode int       `json:"exit_code"`
	At       time.Time `json:"at"`
}

// RankDoubt is what a run's stop has left open on its other nodes.
type RankDoubt struct {
	// Suspected means that a process there may be one of its ranks.
	Suspected bool `json:"suspected,omitempty"`
	// Only means that nothing is in doubt on the run's own node.
	Only bool `json:"only,omitempty"`
}

// Run is all that is known about one `quench run`. It is what a record stores.
type Run struct {
	ID RunID `json:"id"`
	Place
	UID      int       `json:"uid"`
	Command  []string  `json:"command"`
	Dir      string    `json:"dir"`
	Log      string    `json:"log,omitempty"`
	Started  time.Time `json:"started"`
	Policy   Policy    `json:"plan"`
	Detached bool      `json:"detached,omitempty"`

	Supervisor ID      `json:"supervisor"`
	Guard      ID      `json:"guard"`
	Main       ID      `json:"main"`
	Layers     []Layer `json:"layers"`
	Cgroup     string  `json:"cgroup,omitempty"`
	TrackGID   *int    `json:"track_gid,omitempty"`
	AccountUID *int    `json:"account_uid,omitempty"`

	// LogFrom is how much the log held before the run, and ReceiptFile where its user wants the receipt.
	LogFrom     int64  `json:"log_from,omitempty"`
	ReceiptFile string `json:"receipt_file,omitempty"`
	// Waiting is what is in the way of its GPUs, while it waits. Launched is when that wait ended.
	Waiting  string    `json:"waiting,omitempty"`
	Launched time.Time `json:"launched,omitzero"`
	// Reserved are the indexes of the GPUs that it has reserved.
	Reserved []int `json:"reserved,omitempty"`
	// GPUEnv has the variables, as KEY=VALUE, that tell its job and its hooks of those.
	GPUEnv []string `json:"gpu_env,omitempty"`
	// Concluded is when it was last concluded, after its teardown.
	Concluded time.Time `json:"concluded,omitzero"`
	// Cleared is when its last process was seen to have gone, before its teardown.
	Cleared time.Time `json:"cleared,omitzero"`

	// Attempt counts from 1. BeforeStop has only a command and a time limit.
	Attempt    int       `json:"attempt,omitempty"`
	BeforeStop *Teardown `json:"before_stop,omitempty"`
	// MayRestart means that --restart allows an attempt after this one.
	MayRestart bool `json:"may_restart,omitempty"`
	// Nodes, if set, are cleared too when the run ends.
	Nodes *Nodes `json:"nodes,omitempty"`
	// OverSSH means that its stop has met an ssh, and Ranks is set until its other nodes are verified.
	OverSSH bool       `json:"over_ssh,omitempty"`
	Ranks   *RankDoubt `json:"ranks_in_doubt,omitempty"`
	// GPU is what the job was last seen to hold, until that is verified free.
	GPU *GPUClaim `json:"gpu,omitempty"`

	// Containers and Execs are what its Relay has seen it start, until that is verified gone.
	Relay      Relay     `json:"relay,omitzero"`
	Containers []Started `json:"containers,omitempty"`
	Execs      []Exec    `json:"execs,omitempty"`
	// Ending is set as soon as the run is meant to stop.
	Ending   *Ending   `json:"ending,omitempty"`
	Teardown *Teardown `json:"teardown,omitempty"`
	Receipt  *Receipt  `json:"receipt,omitempty"`
	// Closed means that no process is left and the teardown has had its turn.
	Closed bool `json:"closed"`
	Handover
	Origin Origin `json:"origin,omitempty"`
	// Within is the run whose marker it began with, unless it is detached.
	Within RunID `json:"within,omitempty"`
	// Scope is the cgroup in which it began, if it has none of its own.
	Scope Scope `json:"scope,omitempty"`
	// Hardware is that of the machine on which an open run began.
	Hardware Hardware `json:"hardware,omitzero"`

	// Root is the state folder in which the record was found, and Folder the host's folder in that.
	Root   string `json:"-"`
	Folder string `json:"-"`
	// Deserted means that the boot or the container in which it began is over,
	// so that it is this machine's to conclude.
	Deserted bool `json:"-"`
	// WasInit means that its supervisor was the first process of a PID namespace, which died with it.
	WasInit bool `json:"-"`
	// HadNodes means that it began elsewhere and was given other nodes, whose list means nothing here.
	HadNodes bool `json:"-"`
}

// HasOtherNodes reports whether the run was given any node besides its own.
func (r Run) HasOtherNodes() bool { return r.Nodes != nil && len(r.Nodes.Hosts) > 0 }

// maxOthersGrace is the longest grace that root gives on a user's word.
const maxOthersGrace = 5 * time.Minute

// Limited returns a user's run with no wait that is longer than root allows.
func (r Run) Limited(verification, teardown time.Duration) Run {
	r.Policy.Grace = min(max(r.Policy.Grace, 0), maxOthersGrace)
	r.Policy.Timeout = min(max(r.Policy.Timeout, 0), verification)
	for _, hook := range []**Teardown{&r.Teardown, &r.BeforeStop} {
		// To the runner of commands, no time at all means no limit.
		if t := *hook; t != nil && (t.Timeout <= 0 || t.Timeout > teardown) {
			*hook = new(*t)
			(*hook).Timeout = teardown
		}
	}
	return r
}

// Span returns when a closed run ended, and for how long it had run, without its wait for GPUs.
func (r Run) Span() (ended time.Time, lasted time.Duration, over bool) {
	if !r.Closed || r.Ending == nil {
		return ended, 0, false
	}
	// A run that was lost is concluded at some later time, and an earlier release did not record when.
	ended = r.Concluded
	if ended.IsZero() || r.Ending.Reason == ReasonSupervisorLost {
		ended = r.Ending.At
	}
	return ended, ended.Sub(cmp.Or(r.Launched, r.Started)), true
}

// Package launch is `quench run`: the supervisor that starts a job and sees it
// to its end, and the guard that does so if the supervisor is killed.
package launch

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/hex"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/engines"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/launch/watchdog"
)

// Always is a number of restarts without limit.
const Always = -1

// Spec is what the user asked `quench run` for.
type Spec struct {
	// Name is generated if it is empty.
	Name      string
	Command   []string
	Policy    job.Policy
	Teardown  *job.Teardown
	TimeLimit time.Duration
	// GPUs is how many to choose and reserve. WaitGPU, unless nil, is how long to wait
	// for those; or, with no number, for all that are visible.
	GPUs    int
	WaitGPU *time.Duration
	// Log and Receipt, if set, are the absolute paths of the files that take the output and the receipt.
	Log, Receipt string

	Interactive, Detach, DieWithParent, Replace, NoContainers bool
	// Transparent leaves every signal to the job, and has quench end just as the job's main process did.
	Transparent bool

	Watch      watchdog.Spec
	BeforeStop *job.Teardown
	// Restarts is how many there may be, or Always. Backoff is the first pause.
	Restarts int
	Backoff  time.Duration

	Nodes    *job.Nodes
	TrackGID *int
	As       *job.Account
}

// Conclusion is a run whose processes have been dealt with.
type Conclusion struct {
	Run   job.Run
	Facts judge.Facts
	// Output takes what the teardown prints.
	Output *os.File
	// Announce is told when the teardown is about to start.
	Announce func(job.Run)
	Steering job.Steering
	// KeepOpen leaves the record open, for another attempt.
	KeepOpen bool
	// Unrecorded means that the state folder is known never to have heard of the run.
	Unrecorded bool
}

// Services are the other stages, as a supervisor or guard needs them.
type Services interface {
	Place() job.Place
	Self() job.ID
	UserName(uid int) string
	Identify(pid int) (job.ID, job.Liveness)
	// Origin says where a run with this id is beginning.
	Origin(id job.RunID) job.Origin
	// AwaitExit returns when that process has exited.
	AwaitExit(id job.ID)
	// Admit says why a run with this spec and name must not start.
	Admit(ctx context.Context, spec Spec) error
	Save(run job.Run) error
	IssueTicket(id job.RunID) error
	// TakeLease returns the file whose lock shows that the run has a keeper.
	TakeLease(id job.RunID) (*os.File, error)
	// OpenLog opens the run's log, or the default one if it has none yet.
	OpenLog(run job.Run) (*os.File, error)
	HasGPUs() bool
	GPUNodes() []string
	// SampleGPU calls note with what the run holds, whenever it learns more. It reports whether a
	// member has newly opened a device. It asks the driver only then, or if a reading is due.
	SampleGPU(ctx context.Context, run job.Run, due bool, note func(*job.GPUClaim)) (opened bool)
	// Replace cancels the live run of this name, and says why its successor must not start.
	// If the successor may start, doubt says what could not be verified about the old run.
	Replace(ctx context.Context, name string, steering job.Steering) (doubt string, err error)
	Suspended(id job.ID) bool
	// Stuck says why a process that is dying has not died after patience.
	Stuck(id job.ID, patience time.Duration) (_ job.Diagnosis, stuck bool)
	IsShell(pid int) bool
	// IsMember reports whether a process is the run's, and Now is the present on the scale of start times.
	IsMember(run job.Run, pid int) (bool, error)
	Now() uint64
	// Relay is as in package engines.
	Relay(engines.Witness, *job.Account) (*engines.Relay, error)
	// Sleepers says where each process of the run is waiting.
	Sleepers(ctx context.Context, run job.Run) []job.Sleeper
	BeforeStop(ctx context.Context, run job.Run, output *os.File, steering job.Steering)
	// Stop takes the run's processes down the ladder.
	Stop(ctx context.Context, run job.Run, policy job.Policy, steering job.Steering) judge.Facts
	// Conclude runs the teardown, saves the record, and returns it.
	Conclude(ctx context.Context, c Conclusion) job.Run
}

// Console is where a supervisor speaks. Its methods do not block.
type Console interface {
	Progress(job.Progress)
	Warn(err error)
	// Ended reports what the stop of a run did, if that is worth reporting.
	Ended(run job.Run)
	// Detached tells the user of a run that now goes on in the background.
	Detached(id job.RunID, log string)
	// Flush alone waits, for a moment, until the rest has been written.
	Flush()
}

// Env is what a supervisor or guard works with.
type Env struct {
	Services
	Console Console
	Runner  *child.Runner
	// Candidates returns the GPUs that an environment makes visible, as in package engine.
	Candidates func(ctx context.Context, lookup func(string) (string, bool), choosing bool) ([]job.Candidate, error)
}

// NameTaken is the error for a name that a live run has.
func NameTaken(name string) error {
	return fmt.Errorf("a run named %s is still alive; "+
		"choose another name, add --replace, or end it with: quench cancel %[1]s", name)
}

// newID returns an id for a run of this name, or names it after its command.
func newID(name, command string) job.RunID {
	var random [6]byte
	_, _ = rand.Read(random[:]) // it never fails
	token := hex.EncodeToString(random[:])
	if name == "" {
		const maxStem = 24
		stem := strings.Map(func(r rune) rune {
			if job.CheckName(string(r)) != nil {
				return -1
			}
			return r
		}, filepath.Base(command))
		stem = cmp.Or(strings.TrimLeft(stem, ".-"), "run")
		name = stem[:min(len(stem), maxStem)] + "-" + token[:6]
	}
	return job.RunID(name + "@" + token)
}

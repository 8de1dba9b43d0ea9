// Package host is the machine as the rest of quench sees it: a few interfaces,
// and the real thing behind each. Package sim has a fake one. No clock is among
// them, since tests take theirs from testing/synctest.
package host

import (
	"context"
	"os"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/control"
	"github.com/quench-run/quench/internal/engines"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/records"
)

// Processes is the process table.
type Processes interface {
	// Scan returns the live processes that want selects, with their descendants.
	// The snapshot's Gaps list every read that failed.
	Scan(ctx context.Context, want job.Interest) (*job.Snapshot, error)
	// Rescan is Scan for a caller that scans again and again. It may skip what has not run since.
	Rescan(ctx context.Context, want job.Interest) (*job.Snapshot, error)
	// ReadAll returns the live ones among these processes. With an error, some that are missing may be alive.
	ReadAll(pids []int, want job.Interest) (map[int]*job.Process, error)
	Probe(job.ID) job.Liveness
	// Identify returns the identity of the process or thread with this PID, and whether one is alive.
	Identify(pid int) (job.ID, job.Liveness)
	// Leader returns the process that a thread's id belongs to, or 0.
	Leader(tid int) int
	// Hidden reports whether a process is alive that this user may not see.
	Hidden(pid int) bool
	Suspended(job.ID) bool
	Inspect(pid int) (job.Inspection, bool)
	// Serving says whom some processes serve. inside returns all PIDs of their job, should those be needed.
	Serving(pids []int, inside func() []int) map[int]job.Service
	// LastPID is the PID that was handed out last, or 0 where the kernel does not tell.
	LastPID() int
	// Ancestors and Pipeline are those of this quench.
	Ancestors() ([]job.ID, error)
	Pipeline() (readers, feeders []job.ID, err error)
	// Now is the present on the scale of start times, and Started a start as a time of day.
	Now() uint64
	Started(job.ID) time.Time
}

// Signals is how processes are acted on. Only package stop may use it.
type Signals interface {
	// Send signals a process if it is still the one identified. It returns
	// os.ErrProcessDone if it is not, os.ErrPermission if it is refused, and
	// another error if there is no telling, in which case it sends nothing.
	Send(id job.ID, signals ...job.Signal) error
	// KillCgroup kills everything in and beneath a cgroup.
	KillCgroup(dir string) error
	// KillGroup kills all of a process group.
	KillGroup(pgid int) error
	// Adopt tags a member of a job that quench did not start, so that whatever it
	// forks on its way out can be recognised after it has died. It reports whether that
	// worked. An error means that the process could not be identified, and another try may work.
	Adopt(job.ID, job.Tag) (bool, error)
}

// Exits tells when processes have ended, and who may end them.
type Exits interface {
	// Wait returns some of ids as soon as any has exited, or none after limit.
	// It favours those that come first.
	Wait(ids []job.ID, limit time.Duration) []job.ID
	// Permitted reports whether this user may signal a process.
	Permitted(pid int) bool
}

// Devices are the accelerators.
type Devices interface {
	// Present reports, without asking a driver, whether the machine has any.
	Present() bool
	// Read asks the drivers of these nodes, or with none given, all.
	Read(ctx context.Context, nodes []string) job.Reading
	// Confirm replaces whatever a user could have forged in a reading, at the cost of another query.
	Confirm(context.Context, job.Reading) job.Reading
	// Apportion adds each client's share of a busy device's work, where the driver can tell.
	Apportion(context.Context, job.Reading) job.Reading
	// Nodes returns the paths through which they may be opened.
	Nodes() []string
	// Detach has a server that these processes share a device through let go of
	// them. Ending such a client with work in flight can hang the others.
	Detach(clients []*job.Process) error
	// Driver is what the driver of these devices says of itself. Without any, it is not asked.
	Driver(ctx context.Context, devices []job.Occupancy) job.Driver
}

// Accounts are the machine's users.
type Accounts interface {
	// Name returns the name of uid, or the number if it has none.
	Name(uid int) string
	UID(nameOrUID string) (int, error)
	Lookup(nameOrUID string) (job.Account, error)
}

// Locks are held by a process, and vanish with it.
type Locks interface {
	TryLock(control.Address) (release func(), won bool)
}

// Keepers are the supervisors and guards that listen for requests.
type Keepers interface {
	// Listens reports whether a keeper has this address.
	Listens(control.Address) bool
	Send(control.Address, control.Request) (Call, error)
}

// Call is a request that a keeper has been sent. It is as control.Call.
type Call interface {
	Supervisor() int
	Run() (job.Run, error)
	Receipt(context.Context, job.Steering) (job.Receipt, error)
	Close()
}

// Hook is a user's command that runs on a job's behalf, outside the job.
type Hook struct {
	job.Teardown
	Name   string
	Ending job.Ending
	Dir    string
	Env    []string
	// Of is the run whose helper it is marked as.
	Of     job.RunID
	As     *job.Account
	Output *os.File
}

// Hooks runs them.
type Hooks interface {
	// Run returns what became of the hook, and why it could not be started.
	Run(context.Context, Hook) (job.Teardown, error)
}

// Cgroups are those that runs have made.
type Cgroups interface {
	// Release removes a run's cgroup, if it is that user's. With vacate, what is left in it moves to the parent first.
	Release(dir string, uid int, vacate bool)
	// Beneath returns the folders of the runs' cgroups beneath this process's own.
	Beneath() map[job.RunID]string
	// RemoveEmpty removes a cgroup unless it is in use.
	RemoveEmpty(dir string)
}

// Engines run containers. Package engines has the meaning of each call. Only package stop may have one stop anything.
type Engines interface {
	Interest(engine job.Kind) job.Interest
	Usable(engine job.Kind) bool
	Inspect(context.Context, []job.Container) []job.ContainerState
	ImageEnv(ctx context.Context, c job.Container, image string) (job.Environ, error)
	Stop(ctx context.Context, c job.Container, state job.ContainerState, grace time.Duration) error
	CancelInside(ctx context.Context, c job.Container, grace time.Duration, args ...string) error
	Relay(w engines.Witness, account *job.Account) (*engines.Relay, error)
}

// KernelLog is what the kernel has logged about GPUs and tasks.
type KernelLog interface {
	Read() ([]job.KernelEvent, error)
	// NoteReset makes the events so far of the GPU at bus count as cured.
	NoteReset(bus string) error
}

// Settings hold for every command.
type Settings struct {
	// Policy is for jobs that have none of their own.
	Policy job.Policy
	// Keep is how long the records of ended runs are kept.
	Keep time.Duration
	// DriverTimeout is how long a listing waits for a GPU driver.
	DriverTimeout time.Duration
	// TeardownLimit is the longest that root gives a user's teardown.
	TeardownLimit time.Duration
	// OnWarning hears of problems that do not fail the command.
	OnWarning func(error)
}

// Host is one quench's view of one machine. Its fields are fixed before work begins.
type Host struct {
	Settings

	Processes Processes
	Signals   Signals
	Exits     Exits
	Devices   Devices
	Accounts  Accounts
	Locks     Locks
	Keepers   Keepers
	Hooks     Hooks
	Cgroups   Cgroups
	Engines   Engines
	Log       KernelLog
	Disk      records.Disk
	// Store holds the caller's own records.
	Store *records.Store
	// Borrowed is set if root's environment names a user's state folder, as under `sudo -E`.
	Borrowed *records.Store
	Hardware func() job.Hardware

	Place job.Place
	Self  job.ID
	// Began is as in job.Caller.
	Began  uint64
	UID    int
	Getenv func(string) string
	// Keeper means that this quench keeps a run. Its streams are its job's, so it has no pipeline of its own.
	Keeper bool
	// Asking is the caller of the quench that this one acts for, if that is on this machine.
	Asking []job.ID

	caller callerCache
	// stores holds the caller's other stores by their folder, and other users' by their UID.
	stores sync.Map
}

// Warn passes a problem on, if err is one.
func (h *Host) Warn(err error) {
	if err != nil && h.OnWarning != nil {
		h.OnWarning(err)
	}
}

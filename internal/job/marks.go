package job

import (
	"context"
	"strings"
	"time"
)

// Most processes that outlive a scheduler's job have cleared or overwritten their
// environment, and its labels with that. These types carry the marks that remain.

// LoginVar is set for whatever a login, cron, sudo or systemd starts for a user.
const LoginVar = "LOGNAME"

// Anonymous reports whether nothing says that a person or a service has started the process.
func (p *Process) Anonymous() bool {
	_, named := p.Env.Lookup(LoginVar)
	return !named && !p.Terminal && !p.Kernel
}

// IsFile reports whether a descriptor's target is a file, and no device, pipe or socket.
func IsFile(target string) bool {
	device := strings.HasPrefix(target, "/dev/") && !strings.HasPrefix(target, "/dev/shm/")
	return strings.HasPrefix(target, "/") && !device
}

// Only returns the entries that start with one of these prefixes.
func (e Environ) Only(prefixes []string) Environ {
	var kept strings.Builder
	for entry := range strings.SplitSeq(string(e), "\x00") {
		for _, prefix := range prefixes {
			if strings.HasPrefix(entry, prefix) {
				kept.WriteString(entry + "\x00")
				break
			}
		}
	}
	return Environ(kept.String())
}

// Sighting ties one process to a scheduler's job, whatever becomes of its environment and its parent.
type Sighting struct {
	ID
	// Labels are the variables by which the scheduler's package knows that job.
	Labels Environ  `json:"labels"`
	By     Evidence `json:"by"`
}

// GPUsVar is the variable in which schedulers list a job's GPUs.
const GPUsVar = "CUDA_VISIBLE_DEVICES"

// Stint is one job's stay on a machine.
type Stint struct {
	// ID is the job's, without its prefix.
	ID  string
	UID int
	// From is zero if it is not known, and To if the job may still be at work.
	From, To time.Time
	// Closing means that it has ended, and its scheduler is still clearing up after it.
	Closing bool
	// Earlier means that it stands for the attempts before a requeue. Only their output files are known.
	Earlier bool
	// Env has the job's labels, and says which GPUs it could see, as far as that is known.
	Env Environ
	// Views each say which GPUs a part of it could see. Given means that its scheduler has handed it some.
	Views []Environ
	Given bool
	// Outputs are the files that its scheduler opened for it, as patterns for path.Match.
	Outputs []string
	// Nodes lists its machines as its scheduler does.
	Nodes string
}

// Handed returns the stint with a list of GPUs that its scheduler has given it, unless that is empty.
func (s Stint) Handed(gpus string) Stint {
	if gpus != "" {
		s.Given = true
		s.Views = Union(s.Views, []Environ{Environ(GPUsVar + "=" + gpus + "\x00")})
	}
	return s
}

// Running reports whether the job has not ended.
func (s Stint) Running() bool { return s.To.IsZero() && !s.Closing }

// Covers reports whether a user's process, with this start, could have come from the job.
func (s Stint) Covers(uid int, started time.Time) bool {
	// Schedulers give whole seconds.
	inTime := !started.Before(s.From.Add(-time.Second)) && (s.To.IsZero() || started.Before(s.To.Add(time.Second)))
	return uid == s.UID && inTime
}

// Historian is a scheduler that can describe a job of which no labelled process is left.
type Historian interface {
	// Stints returns the job with this id. Without one, it returns all that it remembers of these users' jobs.
	Stints(ctx context.Context, id string, uids []int) ([]Stint, error)
}

// NodeNamer is a scheduler whose name for a machine need not be its host name.
type NodeNamer interface {
	// NodeNames returns its names for this machine, as far as they can be learnt.
	NodeNames(context.Context) []string
}

// Unmarked is a user's process that holds a GPU on a node, and that no run or scheduler has marked.
type Unmarked struct {
	PID  int    `json:"pid"`
	Comm string `json:"comm"`
	// User is empty for the account that was asked.
	User string `json:"user,omitempty"`
	// Age is that of its login, if an ssh from the machine that asks has started it.
	Age time.Duration `json:"age_ns"`
	// Started is by the clock of the quench that has heard of it, so that the nodes' clocks do not matter.
	Started time.Time `json:"-"`
	// FromCaller means that an ssh from the machine that asks has started it.
	FromCaller bool `json:"from_caller,omitempty"`
	// Marks makes it a shell instead, which lacks the marker of a run that was cancelled, and gives it to its commands.
	Marks bool `json:"marks,omitempty"`
	// Here means that it is on the machine that asks.
	Here bool `json:"-"`
}

// PartOf reports whether a scheduler's id is that of a job, or of one of its parts.
func PartOf(id, whole string) bool { return id == whole || strings.HasPrefix(id, whole+".") }

package job

import (
	"errors"
	"slices"
	"strings"
)

// The engines that run containers. All containers of a pod count as one.
const (
	Docker Kind = "docker"
	Podman Kind = "podman"
	Pod    Kind = "pod"
)

const (
	// ExecVar marks what a run has executed inside a container that is not its own.
	ExecVar = "QUENCH_EXEC"
	// RealDockerVar has the address that DOCKER_HOST would have without a run's relay.
	RealDockerVar = "QUENCH_DOCKER_HOST"
	// RelayVar has the relay's.
	RelayVar = "QUENCH_DOCKER_RELAY"
)

// ErrNotMine means that the caller has no access to a container's engine.
var ErrNotMine = errors.New("this user cannot ask its engine")

// Container names one container, and the way to its engine. The zero value is none.
type Container struct {
	Engine Kind `json:"engine"`
	// ID is a pod's UID, and otherwise 64 hex digits.
	ID string `json:"id"`
	// Socket is Docker's, unless that is the one in the caller's environment.
	Socket string `json:"socket,omitempty"`
	// Monitor is the PID of Podman's conmon, if that is known.
	Monitor int `json:"-"`
	// For, unless zero, is the user with whose rights root asks the engine.
	For int `json:"-"`
}

func (c Container) String() string {
	const short = 12
	if c.Engine == Pod {
		return "pod " + c.ID
	}
	return string(c.Engine) + " container " + c.ID[:min(len(c.ID), short)]
}

// Interest selects the container's processes.
func (c Container) Interest() Interest {
	want := Interest{CgroupText: []string{c.ID, strings.ReplaceAll(c.ID, "-", "_")}}
	if c.Engine == Podman { // Without root, it has no cgroup, and only its monitors name it.
		want.Text = []string{c.ID}
	}
	return want
}

// Relay is the socket through which a run's job reaches Docker, whose own is Socket.
type Relay struct {
	Path   string `json:"path"`
	Socket string `json:"socket"`
}

// Started is a container that is a job's, as one that a run's relay has seen it start is.
type Started struct {
	Container
	// At is the engine's time of that start. It is empty until the engine has answered.
	At string `json:"started_at,omitempty"`
	// Named means that a user has named the container, so that any start of it counts.
	Named bool `json:"-"`
}

// Exec is a command that a run has had Docker execute in a container that is not its own.
type Exec struct {
	Container
	// PID led the command's session, and started between From and To, in ticks. It is 0 until it is known.
	PID  int    `json:"pid"`
	From uint64 `json:"from_ticks"`
	To   uint64 `json:"to_ticks"`
}

// ContainerState is an engine's word on a container.
type ContainerState struct {
	// Err is why there is none. Missing means that the engine positively has no such container.
	Err     error
	Missing bool

	ID, Name, Image string
	// Running covers one that is paused, or about to be restarted. PID is that of
	// its first process, if the engine tells.
	Running bool
	PID     int
	// StartedAt is as in Started. Restarts counts those of its policy since it was last started by hand.
	StartedAt string
	Restarts  int
	// ImageEnv are the variables of its image, if those have been asked for. ImageErr is why they are not known.
	ImageEnv Environ
	ImageErr error
	// Reused means that it has ended before, and has been started again by hand.
	Reused bool
	// Revives means that its policy starts it again when it ends, and Always that it does when the engine starts too.
	Revives, Always bool
	Env             Environ
	// Attached means that it was made for a client that stays until it ends.
	Attached bool
	// Answer is whether a pod is wanted, and Parts how many containers it has.
	Answer Answer
	Parts  int
	// Debuggers are the ids of the containers that have been added to a pod, and Final of those that it will not restart.
	Debuggers, Final []string
}

// InAny reports whether p's cgroups name one of these containers of a pod.
func (p *Process) InAny(ids []string) bool {
	return slices.ContainsFunc(ids, func(id string) bool { return strings.Contains(p.Cgroups, id) })
}

// ContainerIn returns the container that the text of /proc/PID/cgroup names. It goes by whole
// components, since from another cgroup namespace a path can begin anywhere.
func ContainerIn(cgroups string) Container {
	for line := range strings.Lines(cgroups) {
		parts := strings.Split(strings.TrimSpace(line), "/")
		for i := 1; i < len(parts); i++ {
			if c := containerNamed(parts[i-1], parts[i]); c.ID != "" {
				return c
			}
		}
	}
	return Container{}
}

func containerNamed(parent, name string) Container {
	const idLength, staticPodLength, uidLength = 64, 32, 36
	name = strings.TrimSuffix(strings.TrimSuffix(name, ".scope"), ".slice")
	prefix, id := "", name
	if i := strings.LastIndexByte(name, '-'); i >= 0 && !strings.HasPrefix(name, "pod") {
		prefix, id = name[:i], name[i+1:]
	}
	uid, isPod := strings.CutPrefix(strings.ReplaceAll(id, "_", "-"), "pod")
	switch digits := strings.ReplaceAll(uid, "-", ""); {
	case isPod && isHex(digits, staticPodLength) && (len(uid) == staticPodLength || len(uid) == uidLength):
		return Container{Engine: Pod, ID: uid}
	case !isHex(id, idLength):
	case prefix == "docker" || prefix == "" && parent == "docker":
		return Container{Engine: Docker, ID: id}
	case prefix == "libpod" || prefix == "libpod-payload":
		return Container{Engine: Podman, ID: id}
	}
	return Container{}
}

func isHex(text string, length int) bool {
	return len(text) == length && strings.Trim(text, "0123456789abcdef") == ""
}

// Valid reports whether the id has the form of a Docker or Podman container's.
func (c Container) Valid() bool { return isHex(c.ID, 64) }

// Monitored returns the container that p watches over if p is Podman's conmon,
// and whether its child is that container's first process. An exec has a conmon too.
func (p *Process) Monitored() (c Container, first bool) {
	if p.Comm != "conmon" {
		return c, false
	}
	id, _ := FlagValue(p.Args, "-c")
	session, _ := FlagValue(p.Args, "-u")
	if c = (Container{Engine: Podman, ID: id, Monitor: p.PID}); !c.Valid() {
		return Container{}, false
	}
	return c, session == id
}

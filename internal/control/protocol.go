// Package control is the line between a run's supervisor and other quench
// commands. It is an abstract Unix socket, so it works without a state folder,
// vanishes with its holders, and doubles as the lock on the run's name.
package control

import (
	"fmt"
	"net"
	"time"

	"github.com/quench-run/quench/internal/job"
)

const (
	// heartbeat is how often a supervisor shows that it is working, and
	// patience how long a silence may last before it counts as wedged.
	heartbeat = 100 * time.Millisecond
	patience  = 2 * time.Second
)

// Address identifies the socket of one user's run of one name.
type Address struct {
	UID          int
	PIDNamespace uint64
	NameHash     uint32
}

func (a Address) socket(purpose string) *net.UnixAddr {
	name := fmt.Sprintf("@quench/%s/%d/%d/%08x", purpose, a.PIDNamespace, a.UID, a.NameHash)
	return &net.UnixAddr{Net: "unix", Name: name}
}

// Request is what a command asks of a supervisor. Supervisors outlive
// upgrades, so fields are only ever added.
type Request struct {
	// Name and Tag, where set, must be the run's own.
	Name string  `json:"name,omitempty"`
	Tag  job.Tag `json:"tag,omitempty"`
	// Cancel, unless empty, is the reason to stop the run for. Without it the
	// request only asks for the run's record.
	Cancel   job.Reason   `json:"cancel,omitempty"`
	Override job.Override `json:"override"`
	// Accepted is the run that a keeper has taken the request for. It is not sent.
	Accepted job.RunID `json:"-"`
	// Shown is what a plan has called the run. It is not sent either.
	Shown string `json:"-"`
}

// Concerns reports whether the request is meant for the run with this id.
func (r Request) Concerns(id job.RunID) bool {
	return (r.Name == "" || r.Name == id.Name() || r.Name == string(id)) && (r.Tag == 0 || r.Tag == id.Tag())
}

// event is one line of a supervisor's answer. An empty one is a heartbeat.
type event struct {
	Run      *job.Run       `json:"run,omitempty"`
	Progress []job.Progress `json:"progress,omitempty"`
	Receipt  *job.Receipt   `json:"receipt,omitempty"`
}

package fleet

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/quench-run/quench/internal/host"
	"github.com/quench-run/quench/internal/job"
)

// protocol is the version of Request and Reply.
const protocol = 1

// Request is what one quench asks of another. Exactly one request is set. A node
// refuses a field that it does not know, so a new one is sent only when it is needed.
type Request struct {
	Version int                `json:"version"`
	Cancel  *job.CancelRequest `json:"cancel,omitempty"`
	List    *job.ListRequest   `json:"list,omitempty"`
	Sweep   *job.SweepRequest  `json:"sweep,omitempty"`
	Doctor  bool               `json:"doctor,omitempty"`
	GPUs    bool               `json:"gpus,omitempty"`
	// Strays goes with Doctor.
	Strays bool `json:"strays,omitempty"`
	// Authorities are those of the asking node.
	Authorities job.Authorities `json:"authorities"`
	// From is where the asking quench is, and Caller that quench with all that it
	// never signals. A host name may be an alias of its own node.
	From   job.Place `json:"from"`
	Caller []job.ID  `json:"caller,omitempty"`
	// DriverTimeout, unless zero, replaces the node's own.
	DriverTimeout time.Duration `json:"driver_timeout_ns,omitempty"`
}

// User is whose jobs the request is about.
func (r Request) User() string {
	switch {
	case r.Cancel != nil:
		return r.Cancel.User
	case r.Sweep != nil:
		return r.Sweep.User
	case r.List != nil:
		return r.List.User
	}
	return ""
}

// ParseRequest refuses what it does not know: a field that it skipped might have narrowed a kill.
func ParseRequest(data []byte) (request Request, err error) {
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	err = decoder.Decode(&request)
	if err == nil && request.Version != protocol {
		err = fmt.Errorf("it has version %d", request.Version)
	}
	if err != nil {
		const text = "the quench here does not understand the request (%w); upgrade it, or set QUENCH_REMOTE_BIN"
		return request, fmt.Errorf(text, err)
	}
	return request, nil
}

// Reply is a node's answer. Fields that are not known are skipped.
type Reply struct {
	Place job.Place `json:"place"`
	// Node is the scheduler's name for the node, if it was reached that way. One machine may serve as several.
	Node    string       `json:"node,omitempty"`
	Receipt *job.Receipt `json:"receipt,omitempty"`
	// Shown is the entry of a job.Consent that covers the processes of a plan.
	Shown string `json:"shown,omitempty"`
	// Report is the JSON that a command which only looks would print.
	Report json.RawMessage `json:"report,omitempty"`
	Error  string          `json:"error,omitempty"`
	// NotFound are the names that no job of this node has.
	NotFound []string `json:"not_found,omitempty"`
	// Unmarked are the caller's GPU holders that are left after the cancel of a run, and that may be its ranks.
	Unmarked []job.Unmarked `json:"unmarked,omitempty"`
}

// NewReply returns the empty reply of this node.
func NewReply(h *host.Host) Reply {
	reply := Reply{Place: h.Place}
	if h.Getenv(job.StepVar) != "" {
		reply.Node = h.Getenv("SLURMD_NODENAME")
	}
	return reply
}

// Failing returns the reply with the errors of a stop.
func (r Reply) Failing(err error) Reply {
	all := []error{err}
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		all = joined.Unwrap()
	}
	for _, err := range all {
		if notFound, ok := errors.AsType[job.NotFoundError](err); ok {
			r.NotFound = append(r.NotFound, notFound.Name)
		} else if err != nil {
			r.Error = err.Error()
		}
	}
	return r
}

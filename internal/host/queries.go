package host

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/quench-run/quench/internal/control"
	"github.com/quench-run/quench/internal/job"
)

// callerCache holds the parts of the caller that have been read without a failure.
type callerCache struct {
	ancestry, whole atomic.Pointer[job.Caller]
}

// Caller returns this quench and what it must never signal. Finding its pipeline
// means reading every process, so that is done only if one of these could be in it.
func (h *Host) Caller(among []*job.Process) (job.Caller, error) {
	piped := slices.ContainsFunc(among, func(p *job.Process) bool {
		return p.ID != h.Self && (job.IsPipe(p.Stdin) || job.IsPipe(p.Stdout))
	})
	if piped && !h.Keeper {
		return h.WholeCaller()
	}
	return h.ancestry()
}

// WholeCaller is Caller with the pipeline in any case.
func (h *Host) WholeCaller() (job.Caller, error) {
	if known := h.caller.whole.Load(); known != nil {
		return *known, nil
	}
	c, err := h.ancestry()
	if err != nil || h.Keeper {
		return c, err
	}
	c.Readers, c.Feeders, err = h.Processes.Pipeline()
	if err != nil {
		return c, fmt.Errorf("find this quench's pipeline: %w", err)
	}
	c.Readers = slices.Concat(c.Readers, h.Asking)
	h.caller.whole.Store(&c)
	return c, nil
}

func (h *Host) ancestry() (job.Caller, error) {
	if known := h.caller.ancestry.Load(); known != nil {
		return *known, nil
	}
	ancestors, err := h.Processes.Ancestors()
	// The asking quench judges whether its own caller is a part of the job.
	c := job.Caller{Self: h.Self, Began: h.Began, Ancestors: ancestors, Readers: h.Asking, Keeper: h.Keeper}
	if err != nil {
		return c, fmt.Errorf("find this quench's ancestors: %w", err)
	}
	h.caller.ancestry.Store(&c)
	return c, nil
}

// Read returns all about one process, or nil if it is gone.
func (h *Host) Read(pid int) (*job.Process, error) {
	found, err := h.Processes.ReadAll([]int{pid}, job.Interest{Full: true})
	return found[pid], err
}

// Holds reads which accelerators a process has open. A failure shows none.
func (h *Host) Holds(p *job.Process) []job.Hold {
	if !h.Devices.Present() {
		return nil
	}
	found, _ := h.Processes.ReadAll([]int{p.PID}, job.Interest{Holds: true})
	if now := found[p.PID]; now != nil && now.ID == p.ID {
		return now.Holds
	}
	return nil
}

// IsDead reports whether a process is known to have died.
func (h *Host) IsDead(id job.ID) bool { return h.Processes.Probe(id) == job.Dead }

// MayLive is the opposite. It is true also of a process that could not be read.
func (h *Host) MayLive(id job.ID) bool { return !h.IsDead(id) }

// Await waits for a process to die, and reports whether it has.
func (h *Host) Await(id job.ID, limit time.Duration) bool {
	// Wait takes whoever has the PID now for the process, so it is not trusted for long.
	const recheck = time.Minute
	deadline := time.Now().Add(limit)
	for h.MayLive(id) {
		left := time.Until(deadline)
		if left <= 0 {
			return false
		}
		if exited := h.Exits.Wait([]job.ID{id}, min(left, recheck)); len(exited) > 0 {
			return true
		}
	}
	return true
}

// Users resolves the value of --user: a name, a UID, "all", or "" for the caller.
func (h *Host) Users(name string) (job.Users, error) {
	switch name {
	case "":
		return job.Users{UID: h.UID}, nil
	case "all":
		return job.Users{All: true}, nil
	}
	uid, err := h.Accounts.UID(name)
	if err != nil {
		return job.Users{}, job.Usage(fmt.Errorf("--user: %w", err))
	}
	return job.Users{UID: uid}, nil
}

// Viewers is Users for a command that by default covers all that the caller may act on.
func (h *Host) Viewers(name string) (job.Users, error) {
	if name == "" && h.UID == 0 {
		name = "all"
	}
	return h.Users(name)
}

// UsersOfRuns returns whose runs a cancel means. An id is unique, so root needs no --user for it.
func (h *Host) UsersOfRuns(cancel job.CancelRequest) job.Users {
	users, _ := h.Users(cancel.User) // The cancel itself reports a name that nobody has.
	isName := func(pattern string) bool { return !job.RunID(pattern).Valid() }
	if h.UID == 0 && cancel.User == "" && !slices.ContainsFunc(cancel.Runs(), isName) {
		return job.Users{All: true}
	}
	return users
}

// OtherUser names a user, unless that is the caller. Numbers may differ between nodes.
func (h *Host) OtherUser(uid int) string {
	if uid == h.UID {
		return ""
	}
	return h.Accounts.Name(uid)
}

// Address is that of a user's socket or lock on this machine.
func (h *Host) Address(uid int, nameHash uint32) control.Address {
	return control.Address{UID: uid, PIDNamespace: h.Place.PIDNamespace, NameHash: nameHash}
}

// RunHook runs a hook, and returns what became of it.
func (h *Host) RunHook(ctx context.Context, hook Hook) job.Teardown {
	done, err := h.Hooks.Run(ctx, hook)
	h.Warn(err)
	return done
}

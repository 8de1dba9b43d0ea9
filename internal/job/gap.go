package job

import (
	"fmt"
	"slices"
	"time"
)

// Liveness is what a look at one process has shown. Not seen is not dead: only
// a missing PID, a zombie with no live thread or a changed start time is.
type Liveness int

// The answers. The zero value authorises nothing.
const (
	Uncertain Liveness = iota
	Alive
	Dead
)

// GapKind is a kind of thing that quench could not see, settle or do. Package
// judge has the table of what each kind means for an outcome.
type GapKind int

// The kinds of gap.
const (
	// ReadFailed is a read of the process table that failed. It may hide any process.
	ReadFailed GapKind = iota
	// ReadStuck is a process whose command line or environment did not come back in time.
	ReadStuck
	// ReadRefused is a process that closes its environment even to its owner.
	ReadRefused
	// OwnWorkSpared is a member that is also a part of quench's caller.
	OwnWorkSpared
	// NewcomerSpared is a process that matches, but that neither consent nor a fresh verdict covers.
	NewcomerSpared
	// Requeued means that the job is wanted again, so that its new processes are another attempt's.
	Requeued
	// Unproven is a process that may be the job's, and was left alone for want of evidence.
	Unproven
	// Hidden is a process that exists, but that this user may not see.
	Hidden
	// HandedOff is work that runs under an outside daemon, such as a container engine.
	HandedOff
	// OverSSH is an ssh client, which may have been running the job on another machine.
	OverSSH
	// NotAsked is a place where the job may have processes, and nobody has looked.
	NotAsked
	// RunsElsewhere is a run whose supervisor is on a machine that was not asked.
	RunsElsewhere
	// NodeFailed is a node that did not answer.
	NodeFailed
	// OwnerFailed is a scheduler or a table that could not say whether its jobs are wanted.
	OwnerFailed
	// Restarted means that something outside the job keeps starting it again.
	Restarted
	// EngineFailed is a container that its engine has not been seen to stop.
	EngineFailed
	// ContainerSpared is a container of the job that was left running, since another job is in it.
	ContainerSpared
	// HolderSpared is a spared process that has a GPU open.
	HolderSpared
	// MemoryLeaked is a GPU with memory in use that no process can be keeping.
	MemoryLeaked
	// StepFailed is a step beside the stop, such as a teardown, that failed.
	StepFailed
	// Remark is something that the user should know, and that casts no doubt.
	Remark
)

// Gap is one thing that quench could not see, settle or do.
type Gap struct {
	Kind GapKind
	// Text says it to the user, with what to do next.
	Text string
	// Process is set if the gap is about one process, and so closes when that has died.
	Process *Process
	// Until, if set, is how long that is worth waiting for.
	Until time.Time
}

// Gap returns a gap of this kind.
func (k GapKind) Gap(text string) Gap { return Gap{Kind: k, Text: text} }

// About returns a gap of this kind that is about p. The text follows p's description.
func (k GapKind) About(p *Process, text string) Gap {
	return Gap{Kind: k, Text: fmt.Sprintf("%s %s", p.Describe(), text), Process: p}
}

// In reports whether any of gaps is of this kind.
func (k GapKind) In(gaps []Gap) bool {
	return slices.ContainsFunc(gaps, func(g Gap) bool { return g.Kind == k })
}

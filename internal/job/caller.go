package job

import "slices"

// Caller is this quench and the processes around it, none of which it ever signals.
type Caller struct {
	Self ID
	// Began is when Self became quench, on the scale of start times.
	Began     uint64
	Ancestors []ID
	// Readers read its output and Feeders feed its input, directly or through other stages of a pipeline.
	Readers, Feeders []ID
	// Keeper means that Self keeps a run, so that its children are the job. Its helpers have a tag of their own.
	Keeper bool
}

// Helper reports whether this quench has started p. It gives each helper a session.
func (c Caller) Helper(p *Process) bool {
	return c.Self.PID != 0 && p.PPID == c.Self.PID && p.SID == p.PID && p.Start >= c.Began && !c.Keeper
}

// Protects returns why a process is a part of the caller, or "".
func (c Caller) Protects(id ID) string {
	switch {
	case slices.Contains(c.Ancestors, id):
		return "an ancestor of this quench"
	case slices.Contains(c.Readers, id) || slices.Contains(c.Feeders, id):
		return "in this quench's pipeline"
	}
	return ""
}

// All returns every process of the caller.
func (c Caller) All() []ID { return slices.Concat([]ID{c.Self}, c.Ancestors, c.Readers, c.Feeders) }

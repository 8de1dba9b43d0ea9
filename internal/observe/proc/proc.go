// Package proc observes processes. It reads the cheapest thing that rules a
// process out, follows processes that are born while it looks, and abandons
// any read that the kernel does not answer.
package proc

import (
	"bytes"
	"encoding/binary"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// Devices tells accelerators from other files.
type Devices interface {
	IsDevice(path string) bool
	// Hold describes an open node, and reads its fdinfo if that would help.
	Hold(path string, fdinfo func() []byte) job.Hold
}

// splitArgs splits a command line. A retitled process pads its own with NULs.
func splitArgs(raw []byte) []string {
	raw = bytes.TrimRight(raw, "\x00")
	if len(raw) == 0 {
		return nil
	}
	return strings.Split(string(raw), "\x00")
}

// parseProcArgs reads macOS's kern.procargs2: a count, the executable's path,
// padding, and then the arguments, followed by the environment.
func parseProcArgs(raw []byte) []string {
	if len(raw) < 4 {
		return nil
	}
	_, rest, _ := bytes.Cut(raw[4:], []byte{0})
	words := splitArgs(bytes.TrimLeft(rest, "\x00"))
	return words[:min(len(words), int(binary.LittleEndian.Uint32(raw)))]
}

// Probe says whether this very process still has a live thread.
func (t *Table) Probe(id job.ID) job.Liveness {
	if id.PID <= 0 {
		return job.Uncertain
	}
	now, liveness := t.Identify(id.PID)
	switch {
	case liveness != job.Alive || now == id:
		return liveness
	case id.Start == 0: // Its start time was never read, so this may be the same process.
		return job.Uncertain
	}
	return job.Dead
}

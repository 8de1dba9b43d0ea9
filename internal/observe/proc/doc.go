// Package proc observes processes. It reads the cheapest thing that rules a
// process out, follows processes that are born while it looks, and abandons
// any read that the kernel does not answer.
package proc

import (
	"bytes"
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

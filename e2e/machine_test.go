//go:build linux && machine

package e2e

import (
	"slices"
	"testing"
)

// TestMachine is a single test so that its cases can share a guest, whose boot is slow.
func TestMachine(t *testing.T) {
	bed := newTestbed(t)
	nfsCases(bed)
	escapeCases(bed)
	stuckCases(bed)
	walkCases(bed)
	recoverCases(bed)
	sessionCases(bed)
	unitCases(bed)
	endingCases(bed)
	for _, name := range shortCases() {
		if !slices.Contains(bed.names, name) {
			t.Errorf("there is no case %s for -short to run", name)
		}
	}
}

// shortCases are all that -short runs.
func shortCases() []string {
	return []string{
		"sudo/setsid", "unit/example-stops", "stuck/asleep", "stuck/main-process-of-alice",
		"recover/dropped-connection", "walk/to-a-reset",
	}
}

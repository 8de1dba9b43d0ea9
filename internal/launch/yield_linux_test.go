package launch

import (
	"testing"

	"golang.org/x/sys/unix"
)

func TestTheJobLeavesRoomForItsKeepers(t *testing.T) {
	for limit, want := range map[uint64]uint64{100: 75, 4096: 4032, unix.RLIM_INFINITY: 0} {
		if got := jobProcesses(limit, 1000); got != want || jobProcesses(limit, 0) != 0 {
			t.Errorf("a limit of %d: got %d", limit, got)
		}
	}
	for memory, want := range map[uint64]int{1 << 40: 1, 8 << 30: 8, 256 << 20: 250, 1 << 20: 1000} {
		if got := jobOOMScore(0, memory); got != want {
			t.Errorf("%d bytes: got %d, want %d", memory, got, want)
		}
	}
}

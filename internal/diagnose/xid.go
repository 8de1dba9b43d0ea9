package diagnose

import (
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// action is what an event calls for, from the mildest.
type action int

const (
	nothing action = iota
	restartApplication
	resetGPU
	restartMachine
)

func (a action) String() string {
	return [...]string{
		nothing:            "none",
		restartApplication: "restart the application",
		resetGPU:           "reset the GPU: sudo quench recover --gpu N",
		restartMachine:     "restart the machine: sudo quench recover --gpu N --up-to reboot",
	}[a]
}

// explain gives an event's meaning, and NVIDIA's immediate action for it.
func explain(e job.KernelEvent) (meaning string, a action) {
	switch {
	case e.OffBus:
		return "the GPU has fallen off the bus", restartMachine
	case e.AMD && strings.Contains(e.Line, "failed"):
		return "amdgpu could not reset the GPU", restartMachine
	case e.AMD:
		return "amdgpu has reset the GPU", restartApplication
	case e.Xid == 154:
		_, to, _ := strings.Cut(e.Line, " to ")
		return "the recovery action changed to " + to, recoveryAction(to)
	}
	known, ok := map[int]struct {
		meaning string
		action
	}{
		8:  {"the GPU stalled", restartApplication},
		13: {"an engine exception", restartApplication},
		31: {"a page fault on the GPU", restartApplication},
		32: {"a bad command stream", restartApplication},
		94: {"a contained memory error", restartApplication},

		43: {"a channel was stopped", nothing},
		63: {"a memory row was remapped", nothing},
		92: {"frequent single-bit errors", nothing},
		45: {"clean-up after a kill, or after another Xid, which is the one to follow", nothing},

		48:  {"a double-bit ECC error", resetGPU},
		74:  {"an NVLink error", resetGPU},
		62:  {"the GPU's controller halted", resetGPU},
		64:  {"a row could not be remapped", resetGPU},
		95:  {"an uncontained memory error", resetGPU},
		109: {"a context switch timed out", resetGPU},
		119: {"the GSP did not answer", resetGPU},
		120: {"a GSP error", resetGPU},
		140: {"an unrecovered ECC error", resetGPU},
		143: {"the GPU failed to initialise", resetGPU},

		79: {"the GPU has fallen off the bus", restartMachine},
	}[e.Xid]
	if ok {
		return known.meaning, known.action
	}
	if strings.Contains(e.Line, " Fatal ") {
		return "a fatal error; see NVIDIA's catalogue of Xids", resetGPU
	}
	return "see NVIDIA's catalogue of Xids", restartApplication
}

// recoveryAction reads the driver's own word for what a GPU needs.
func recoveryAction(text string) action {
	text = strings.ToLower(text)
	switch {
	case strings.Contains(text, "reboot"):
		return restartMachine
	case strings.Contains(text, "reset") || strings.Contains(text, "drain") || text == "yes":
		return resetGPU
	}
	return nothing
}

// NeedsReset reports whether a driver's word for a GPU calls for a reset or more.
func NeedsReset(word string) bool { return recoveryAction(word) >= resetGPU }

// LoggedFault returns the last event of the GPU at bus that calls for a reset or more, or "".
func LoggedFault(log []job.KernelEvent, bus string) string {
	for _, e := range slices.Backward(log) {
		stands := !e.Hung && !e.Cured && e.Bus != "" && strings.HasPrefix(bus, e.Bus)
		if meaning, a := explain(e); stands && a >= resetGPU {
			return "the kernel has logged a fault in this boot: " + meaning
		}
	}
	return ""
}

package proc

import (
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// multiprocessing makes two pipes for each forked worker, one straight after the other. The worker keeps the
// writing end of the first and the reading end of the second, and opens /dev/null to read. Its parent keeps the
// other two ends, even after the worker's death, and passes them on to its later workers.

// ofPoolWorker reports whether these are the descriptors of such a worker. A daemon opens /dev/null to write too.
func (r *reader) ofPoolWorker(f descriptors) bool {
	if len(f.ends) < 2 || len(f.nulls) == 0 {
		return false
	}
	for _, path := range f.nulls {
		if flags, known := r.flags(path); !known || flags&unix.O_ACCMODE != unix.O_RDONLY {
			return false
		}
	}
	var ends []pipeEnd
	for _, end := range f.ends {
		// Python closes its own pipes on exec. Any other has come from what started the program.
		if flags, _ := r.flags(end.path); flags&unix.O_CLOEXEC != 0 {
			ends = append(ends, pipeEnd{end.pipe, flags&unix.O_ACCMODE != unix.O_RDONLY})
		}
	}
	return hasWorkersEnds(ends)
}

// flags returns how the descriptor at a path is open.
func (r *reader) flags(path string) (flags int, known bool) {
	info, _ := r.whole(strings.Replace(path, "/fd/", "/fdinfo/", 1))
	_, rest, _ := strings.Cut(string(info), "flags:")
	_, err := fmt.Sscanf(rest, "%o", &flags)
	return flags, err == nil
}

// hasWorkersEnds reports whether a writing end comes before a reading end, other than in the pairs that
// a parent keeps. The ends are in the order of their descriptors.
func hasWorkersEnds(ends []pipeEnd) bool {
	for i, reading := range ends {
		if reading.writes || slices.Contains(ends, pipeEnd{pipeAfter(reading, 1), true}) {
			continue
		}
		// A pipe that the worker was given to read may have been made just before its own two.
		isItsPartner := func(end pipeEnd) bool {
			ofParent := slices.Contains(ends, pipeEnd{pipeAfter(end, -1), false})
			return end.writes && (!ofParent || pipeAfter(end, 1) == reading.pipe)
		}
		if slices.ContainsFunc(ends[:i], isItsPartner) {
			return true
		}
	}
	return false
}

// pipeAfter returns the pipe that was made so many places after an end's. The kernel numbers them in order.
func pipeAfter(end pipeEnd, places int64) string {
	const form = "pipe:[%d]"
	var number int64
	_, _ = fmt.Sscanf(end.pipe, form, &number) // Every pipe has a name of this form.
	return fmt.Sprintf(form, number+places)
}

package proc

import (
	"strings"
	"testing"
)

func TestAWorkerIsToldFromItsParentByItsPipes(t *testing.T) {
	// Each end is r or w, and the number of its pipe.
	for name, c := range map[string]struct {
		ends   string
		worker bool
	}{
		"a first worker":                  {"w1 r2", true},
		"a second worker":                 {"r1 w3 w2 r4", true},
		"a replacement, amid a sibling's": {"r1 w7 r8 w2", true},
		"a worker with a later pipe":      {"w5 r6 w1", true},
		"a worker whose pipes lie apart":  {"w1 r1025", true},
		"a worker that is fed":            {"r1 w2 r3", true},
		"the parent of five":              {"r1 r3 r5 w2 r7 w4 r9 w6 w8 w10", false},
		"a parent whose pipes lie apart":  {"r1 w1025", false},
		"the reader of a child's output":  {"r1 r2", false},
		"a parent with a child's result":  {"r1 r2 w3", false},
	} {
		var ends []pipeEnd
		for _, end := range strings.Fields(c.ends) {
			ends = append(ends, pipeEnd{"pipe:[" + end[1:] + "]", end[0] == 'w'})
		}
		if got := hasWorkersEnds(ends); got != c.worker {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

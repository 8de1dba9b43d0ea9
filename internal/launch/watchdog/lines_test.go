package watchdog

import (
	"flag"
	"os"
	"regexp"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func TestMain(m *testing.M) {
	_ = flag.Set("rapid.seed", "1") // a typed flag still wins
	os.Exit(m.Run())
}

func feed(t *rapid.T, l *lines, text string) {
	for text != "" {
		n := rapid.IntRange(1, len(text)).Draw(t, "write")
		l.write([]byte(text[:n]))
		if text = text[n:]; len(l.partial) > maxLine {
			t.Fatalf("%d bytes are held", len(l.partial))
		}
	}
}

func TestAMatchDoesNotDependOnHowWritesAreSplit(t *testing.T) {
	long := strings.Repeat("x", maxLine-4)
	for _, c := range []struct {
		pattern, text string
		want          bool
	}{
		{"CUDA error", "a\nb\nRuntimeError: CUDA error: x\nc\n", true},
		{"CUDA error", "ok\n 10%|#  |\r 20%|## |\rCUDA error", true},
		{"CUDA error", "\x1b[1;31mCUDA\x1b[0m \x1b]0;title\aerr\x1b(Bor", true},
		{"CUDA error", long + "CUDA error" + long + long, true},
		{"CUDA error", "CUDA \nerror\nCUDA\r error", false},
		{`(?i)^nan$`, "1\r\nNaN\r\n", true},
		{`error$`, "error count: 0\n", false},
		{`\berror\b`, "no errors\n", false},
		{`^y`, "x" + strings.Repeat("y", 2*maxLine), false},
	} {
		rapid.Check(t, func(t *rapid.T) {
			got := false
			feed(t, &lines{patterns: newPatterns([]*regexp.Regexp{regexp.MustCompile(c.pattern)}, nil), failed: func(string) { got = true }}, c.text)
			if got != c.want {
				t.Fatalf("%s in %.60q: got %v", c.pattern, c.text, got)
			}
		})
	}
}

func TestOnlyAChangedValueIsProgress(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		got := 0
		l := &lines{patterns: newPatterns(nil, regexp.MustCompile(`step (\d+)`)), progressed: func() { got++ }}
		feed(t, l, "t=1 step 12\nt=2 step 12\nnoise\rt=3 step 12\rt=4 step 13")
		before := got
		l.settle()
		l.settle()
		if before != 1 || got != 2 {
			t.Fatalf("got %d, and %d with the unfinished line", before, got)
		}
	})
}

func TestWhoseValueALineIsComparedWith(t *testing.T) {
	for text, want := range map[string]int{
		strings.Repeat("rank0 step 5\nrank1 step 4\n", 9):                                          2,
		"1.01 [rank0]: step 5\n1.02 [rank1]: step 4\n1.03 [rank0]: step 5\n1.04 [rank1]: step 4\n": 2,
		strings.Repeat("[GPU0] step 5\n[GPU1] step 4\n", 9):                                        2,
		strings.Repeat("cuda:0 step 5\n[r1] step 4\n", 9):                                          2,
		strings.Repeat(" 0: step 5\n 1: step 4\n", 9):                                              2,
		strings.Repeat("\r 33%|#  | step 1\r 67%|## | step 2\r100%|###| step 3\n", 9):              27,
		strings.Repeat("rank0 [50%] step 1\nrank1 [50%] step 1\nrank0 step 2\nrank1 step 2\n", 2):  7,
	} {
		got := 0
		l := &lines{patterns: newPatterns(nil, regexp.MustCompile(`step (\d+)`)), progressed: func() { got++ }}
		if l.write([]byte(text)); got != want {
			t.Errorf("%.40q: got %d signs of progress, want %d", text, got, want)
		}
	}
}

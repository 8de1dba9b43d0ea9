package watchdog

import (
	"flag"
	"fmt"
	"math/rand/v2"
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
			feed(t, &lines{patterns: newPatterns(Spec{FailOn: []*regexp.Regexp{regexp.MustCompile(c.pattern)}}), failed: func(string) { got = true }}, c.text)
			if got != c.want {
				t.Fatalf("%s in %.60q: got %v", c.pattern, c.text, got)
			}
		})
	}
}

func TestOnlyAChangedValueIsProgress(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		got := 0
		l := &lines{patterns: progressBy(`step (\d+)`), progressed: func() { got++ }}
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
		strings.Repeat("rank0 [50%] step 1\nrank1 [50%] step 1\nrank0 step 2\nrank1 step 2\n", 2):  4,
	} {
		got := 0
		l := &lines{patterns: progressBy(`step (\d+)`), progressed: func() { got++ }}
		if l.write([]byte(text)); got != want {
			t.Errorf("%.40q: got %d signs of progress, want %d", text, got, want)
		}
	}
}

// countsLate returns how many of the lines of the last round are progress.
func countsLate(rounds int, round func(n int) string) (late int) {
	l := &lines{patterns: progressBy(`step (\d+)`), progressed: func() { late++ }}
	for n := range rounds {
		late = 0
		l.write([]byte(round(n)))
	}
	return late
}

func TestFrozenRanksAreAStallWhateverTheirLabels(t *testing.T) {
	for _, format := range []string{
		"%[3]d.5 [learner-%[1]d] step %[2]d\n", "12:%[3]d|shard%[1]d|INFO step %[2]d\n", "step %[2]d on rank %[1]d t=%[3]d\n",
		"(Actor ip=10.0.0.%[1]d) epoch 3 step %[2]d beat %[3]d\n", "epoch=1798000%03[3]d r%[1]d step %[2]d\n",
		"%[3]d r%[1]d step %[2]d loss 0.%[1]d\n",
	} {
		for _, values := range [][]int{{5, 4}, {5, 4, 4, 5, 5, 4}, {0, 1, 2, 3, 4, 5, 6, 7}} {
			late := countsLate(3000, func(n int) (text string) {
				for rank, value := range values {
					text += fmt.Sprintf(format, rank, value, n)
				}
				return text
			})
			if late != 0 {
				t.Errorf("%q at %v: %d lines are progress", format, values, late)
			}
		}
	}
	if late := countsLate(9, func(int) string { return "step 5\nstep 4\n" }); late != 0 {
		t.Errorf("without labels, %d lines are progress", late)
	}
}

func TestACounterThatStartsOverIsProgress(t *testing.T) {
	for format, fewest := range map[string]int{
		"epoch %[1]d step %[2]d seen=%[3]d\n": 1, "Epoch: [%[1]d] rank0 step %[2]d\nEpoch: [%[1]d] rank1 step %[2]d\n": 2,
		"step %[2]d\n": 3, "pass %[1]d step %[2]d (%[3]d%%)\n": 3, "pass %[1]d step %[2]d seen=%[3]d\n": remembered + 1,
	} {
		for _, steps := range []int{fewest, 20, 500} {
			late := countsLate(12, func(epoch int) (text string) {
				for step := range steps {
					text += fmt.Sprintf(format, epoch, step, 32*step)
				}
				return text
			})
			if late < steps {
				t.Errorf("%q with %d steps: %d lines are progress", format, steps, late)
			}
		}
	}
}

func TestEpochsThatStartOverAreProgress(t *testing.T) {
	for _, epochs := range []int{3, 8, 20} {
		late := countsLate(12, func(fold int) (text string) {
			for epoch := range epochs {
				text += fmt.Sprintf("steps_per_epoch 40 fold %d epoch %d step 0\n", fold, epoch)
			}
			return text
		})
		if late < epochs-2 { // It takes three lines to see that they count up.
			t.Errorf("with %d epochs in a fold, %d lines are progress", epochs, late)
		}
	}
}

func TestALineThatIsRedrawnBeginsAgain(t *testing.T) {
	got := 0
	l := &lines{patterns: progressBy(`^step (\d+)`), progressed: func() { got++ }}
	l.write([]byte("step 1\x1b[2K\x1b[1Gstep 2\x1b[2K\x1b[Gstep \x1b[11G3\n"))
	if got != 3 {
		t.Errorf("%d of 3 steps are progress", got)
	}
}

func TestALossIsKnownHoweverItIsPrinted(t *testing.T) {
	for _, format := range []string{"loss 0.%d", "loss:0.%d", `{"loss":0.%d}`, "train/loss=0.%d", "Loss: 0.%d."} {
		late := countsLate(12, func(pass int) string {
			return fmt.Sprintf("step 0 "+format+"\nstep 1 "+format+"\n", 90-2*pass, 89-2*pass)
		})
		if late < 2 {
			t.Errorf("%s: %d lines are progress", format, late)
		}
	}
}

func TestAShortEpochWithAChangingLossIsProgress(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for _, format := range []string{"step %d lr 0.0%[1]d loss: %.3f\n", "{'loss': %.4[2]f, 'at': 'step %[1]d'}\n"} {
		for steps := 2; steps <= remembered; steps++ {
			late := countsLate(5, func(int) (text string) {
				for line := range 200 * steps {
					text += fmt.Sprintf(format, line%steps, random.Float64())
				}
				return text
			})
			if late < 20 {
				t.Errorf("%q with %d steps: %d lines are progress", format, steps, late)
			}
		}
	}
}

func TestALabelMayHaveTwoWords(t *testing.T) {
	late := countsLate(9, func(int) (text string) {
		for rank := range 8 {
			text += fmt.Sprintf("host%d gpu%d step %d\n", rank/2, rank%2, 100+rank%3)
		}
		return text
	})
	if late != 0 {
		t.Errorf("%d lines are progress", late)
	}
}

func TestACounterWithoutLineEndsIsProgress(t *testing.T) {
	got := 0
	l := &lines{patterns: progressBy(`step (\d+)`), progressed: func() { got++ }}
	for step := range 20 {
		l.write(fmt.Appendf(nil, "step %d ", step))
		l.settle()
	}
	if got != 20 {
		t.Errorf("got %d signs of progress", got)
	}
}

func progressBy(texts ...string) *patterns {
	var spec Spec
	for _, text := range texts {
		spec.Progress = append(spec.Progress, regexp.MustCompile(text))
	}
	return newPatterns(spec)
}

func TestAnyPatternsValueIsProgress(t *testing.T) {
	got := 0
	l := &lines{patterns: progressBy(`epoch (\d+)`, `step (\d+)`), progressed: func() { got++ }}
	l.write([]byte("epoch 1 step 1\n"))
	got = 0
	l.write([]byte("epoch 1 step 2\nepoch 1 step 3\nepoch 1 step 3\n"))
	if got != 2 {
		t.Errorf("got %d signs of progress, want 2", got)
	}
}

package job

import "testing"

// Running jobs and their supervisors outlive upgrades, so these numbers are a
// stored format.
func TestTagsNeverChange(t *testing.T) {
	tag := RunID("train@0123456789ab").Tag()
	if tag != 0x7408b7aa6259c9bf || tag.As(RoleGuard) != tag|3<<55 || tag.As(RoleHook).Run() != tag {
		t.Errorf("got %#x", uint64(tag))
	}
	if tag.NameHash() != NameHash("train") || TagOf(uint64(tag)) != tag || TagOf(^uint64(0)) != 0 || TagOf(1024) != 0 {
		t.Error("a tag does not read back, or an ordinary limit reads as one")
	}
}

func TestParseSignal(t *testing.T) {
	for _, text := range []string{"TERM", "term", "SIGTERM", "sigterm", "15"} {
		if got, err := ParseSignal(text); got != Term || err != nil {
			t.Errorf("%s: got %v, %v", text, got, err)
		}
	}
	for _, text := range []string{"", "0", "-9", "65", "SIG", "none"} {
		if got, err := ParseSignal(text); err == nil {
			t.Errorf("%q: got %v", text, got)
		}
	}
}

func TestOnlyACancelOfRunsByTheirIDsIsRepeatable(t *testing.T) {
	for name, c := range map[string]struct {
		selection Selection
		want      bool
	}{
		"an id":       {Selection{Jobs: []string{"train@12ab"}}, true},
		"a name":      {Selection{Jobs: []string{"train@12ab", "train"}}, false},
		"a Slurm job": {Selection{Jobs: []string{"slurm:7"}}, false},
		"a PID":       {Selection{Jobs: []string{"train@12ab"}, PIDs: []int{7}}, false},
		"all":         {Selection{All: true}, false},
	} {
		if got := (CancelRequest{Selection: c.selection}).Repeatable(); got != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

package job

import (
	"go/build"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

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

func TestStagesImportJobAndNotEachOther(t *testing.T) {
	const internal = "github.com/quench-run/quench/internal/"
	// Plumbing, which knows nothing of the pipeline.
	common := []string{"job", "child", "bounded", "cgroup", "control", "textfile"}
	err := filepath.WalkDir("..", func(dir string, entry fs.DirEntry, err error) error {
		stage, _, _ := strings.Cut(strings.TrimPrefix(dir, "../"), "/")
		if err != nil || !entry.IsDir() {
			return err
		}
		pkg, _ := build.ImportDir(dir, 0) // some folders hold no Go
		for _, path := range pkg.Imports {
			if strings.Contains(path, "charmbracelet/bubbletea") || strings.HasSuffix(path, "lipgloss/v2/compat") {
				t.Errorf("%s imports %s, which queries the terminal at start-up", dir, path)
			}
			name, ours := strings.CutPrefix(path, internal)
			joins := slices.Contains([]string{"engine", "cli", "top"}, stage)
			if ours && !joins && (stage == "job" || !slices.Contains(common, name) && !strings.HasPrefix(name+"/", stage+"/")) {
				t.Errorf("%s imports %s", dir, name)
			}
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
}

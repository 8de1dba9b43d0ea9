package watchdog

import (
	"os"
	"path/filepath"
	"regexp"
	"testing"
)

func TestWhichChangesBehindLinksAreProgress(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	t.Chdir(t.TempDir())
	for _, folder := range []string{"home/project/src", "scratch/checkpoints"} {
		must(os.MkdirAll(folder, 0o700))
	}
	isProgress := map[string]bool{
		"scratch/checkpoints/model.pt": true, "scratch/last.pt": true, "scratch/other": false, "home/project/train.log": false,
	}
	for file := range isProgress {
		must(os.WriteFile(file, nil, 0o600))
	}
	for link, target := range map[string]string{
		"home/project/checkpoints": "../../scratch/checkpoints", "home/project/last.pt": "../../scratch/last.pt",
		"home/project/latest.log": "train.log", "home/project/dangling": "nothing",
		"scratch/checkpoints/back": "../../home/project",
	} {
		must(os.Symlink(target, link))
	}
	t.Chdir("home/project/src")
	w := &Watchdog{Spec: Spec{Follow: []string{"../train.log"}, Progress: []*regexp.Regexp{regexp.MustCompile("step")}}}
	for file, want := range isProgress {
		before := w.fingerprint("..")
		must(os.WriteFile(filepath.Join("../../..", file), []byte("more"), 0o600))
		if got := w.fingerprint("..") != before; got != want {
			t.Errorf("%s: got %v", file, got)
		}
	}
}

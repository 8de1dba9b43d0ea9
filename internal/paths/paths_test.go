package paths

import (
	"errors"
	"os"
	"slices"
	"testing"
)

func TestStepsFollowLinksAndEnd(t *testing.T) {
	dir := t.TempDir()
	err := errors.Join(
		os.Mkdir(dir+"/real", 0o700), os.Symlink("real/../far", dir+"/near"), os.Symlink("/mnt/dead", dir+"/far"),
		os.Symlink("loop", dir+"/loop"),
	)
	if err != nil {
		t.Fatal(err)
	}
	if steps := slices.Collect(Steps(dir + "/near/state")); steps[len(steps)-1] != "/mnt/dead/state" {
		t.Errorf("got %q", steps)
	}
	if steps := slices.Collect(Steps(dir + "/loop")); len(steps) > 2*maxLinks {
		t.Errorf("a loop took %d steps", len(steps))
	}
}

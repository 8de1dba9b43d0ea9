package skips

import (
	"os/exec"
	"path/filepath"
	"testing"
)

// Archive returns the source at a commit, as a tar file. An exported tree and a
// shallow clone lack the history, so the test is skipped there, even in CI.
func Archive(t testing.TB, commit string) []byte {
	t.Helper()
	// Left to search, git would find a repository that an exported tree lies in.
	repository := "--git-dir=" + filepath.Join(Root(), ".git")
	if exec.Command("git", repository, "cat-file", "-e", commit+"^{commit}").Run() != nil {
		announce(t, "there is no git history with the commit "+commit)
	}
	archive, err := exec.Command("git", repository, "archive", commit).Output()
	if err != nil {
		t.Fatalf("git archive %s: %v", commit, err)
	}
	return archive
}

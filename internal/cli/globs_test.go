package cli

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"
)

func TestWhatAFollowedGlobMatches(t *testing.T) {
	for typed, name := range map[string]string{
		"layers=[64,64]/{train,val}.log": "layers=[64,64]/val.log",
		"layers=[64,64]/rank[0-3].log":   "layers=[64,64]/rank2.log",
		"dims=[-1,3]/*.log":              "dims=[-1,3]/a.log",
		"aug=[]/*.log":                   "aug=[]/a.log",
		"{a,b}.log":                      "{a,b}.log",
		`n=\[4].log`:                     "n=[4].log",
		"rank[!0].log":                   "rank1.log",
		"a[-_]b.log":                     "a-b.log",
		"k=[[3,3],[5,5]]/*.log":          "k=[[3,3],[5,5]]/a.log",
		"{main,rank[!0]}.log":            "rank1.log",
		"ckpt*/":                         "ckpt1",
	} {
		globs, err := globsOf([]string{typed})
		matches := func(glob string) bool {
			matched, _ := filepath.Match(glob, name)
			return matched
		}
		if err != nil || !slices.ContainsFunc(globs, matches) {
			t.Errorf("%s gives %q, %v", typed, globs, err)
		}
	}
	if globs, _ := globsOf([]string{"gpus=[0,1]/*.log"}); len(globs) != 1 {
		t.Errorf("the folder of a list is read as a class too: %q", globs)
	}
	for _, typed := range []string{"", "[", "a/**/b", "[a][b][c][d][e][f][g]"} {
		if globs, err := globsOf([]string{typed}); err == nil {
			t.Errorf("%q gives %q", typed, globs)
		}
	}
}

func TestAGlobGoesUpFromWhereALinkLeads(t *testing.T) {
	t.Chdir(t.TempDir())
	err := errors.Join(os.MkdirAll("project/src", 0o700), os.Symlink("project/src", "code"), os.WriteFile("project/a.log", nil, 0o600))
	globs, globErr := globsOf([]string{"code/../*.log"})
	if err != nil || globErr != nil {
		t.Fatal(err, globErr)
	}
	if found, _ := filepath.Glob(globs[0]); !slices.Equal(found, []string{"project/a.log"}) {
		t.Errorf("%q finds %q", globs, found)
	}
}

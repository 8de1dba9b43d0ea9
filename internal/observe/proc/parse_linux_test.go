package proc

import (
	"slices"
	"strings"
	"testing"

	"github.com/quench-run/quench/internal/job"
)

const statTail = " S 7 8 9 0 -1 4194560 1 0 0 0 0 0 0 0 20 0 3 0 12345 1 1 1 1 1 1 0 0 0 0 6 0 0 0 0 17 1 0 0 0 0 0\n"

func FuzzStatSurvivesAnyName(f *testing.F) {
	for _, name := range []string{"python", "", ") Z 1 1\n))\n) Z", "(("} {
		f.Add(name)
	}
	f.Fuzz(func(t *testing.T, name string) {
		s, ok := parseStat([]byte("42 (" + name + ")" + statTail))
		if !ok || string(s.comm) != name || s.state != 'S' || s.ppid != 7 || s.pgid != 8 || s.sid != 9 || s.threads != 3 || s.start != 12345 || s.ignored != 6 {
			t.Errorf("got %+v", s)
		}
	})
}

func FuzzProcFiles(f *testing.F) {
	f.Add([]byte("1 (a)" + statTail))
	f.Add([]byte("Name:\tx\nUid:\t1\t2\t3\t4\nMax file locks  12 unlimited\n"))
	f.Add([]byte("7f-8f rw-s 0 00:05 9   /dev/nvidia0 (deleted)"))
	f.Fuzz(func(t *testing.T, text []byte) {
		if s, ok := parseStat(text); ok && !strings.Contains(string(text), "("+string(s.comm)+")") {
			t.Errorf("invented the name %q", s.comm)
		}
		if uid, _ := parseOwner(text); uid != job.NoUID && !strings.Contains(string(text), "\nUid:") {
			t.Errorf("invented the UID %d", uid)
		}
		if tag := parseTag(text); tag != job.TagOf(uint64(tag)) {
			t.Errorf("invented the tag %x", tag)
		}
		if path := parseMappedPath(text); path != nil && path[0] != '/' {
			t.Errorf("invented the path %q", path)
		}
	})
}

func TestOwnerIsTheRealUID(t *testing.T) {
	uid, groups := parseOwner([]byte("Name:\tUid:\t0\nUid:\t1000\t0\t0\t0\nGid:\t5\t5\t5\t5\nGroups:\t27 700 \n"))
	if uid != 1000 || !slices.Equal(groups, []int{5, 5, 5, 5, 27, 700}) {
		t.Errorf("got %d, %v", uid, groups)
	}
}

func TestADefunctLeaderWithAThreadIsAlive(t *testing.T) {
	if !(stat{state: 'Z', threads: 2}).alive() || (stat{state: 'Z', threads: 1}).alive() {
		t.Error("a zombie is alive exactly when another thread is")
	}
}

func TestMacOSArguments(t *testing.T) {
	if got := parseProcArgs([]byte("\x02\x00\x00\x00/bin/python\x00\x00\x00python\x00a b\x00SECRET=1\x00")); !slices.Equal(got, []string{"python", "a b"}) {
		t.Errorf("got %q", got)
	}
}

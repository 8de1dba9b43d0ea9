package config

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
)

func load(t *testing.T, text string) (Config, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "config.toml")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return Load(path, new(child.Runner))
}

func TestSpellingsOfOneConfiguration(t *testing.T) {
	for _, text := range []string{
		"grace = '90s'\nsignal = 'INT'", "\ufeffgrace = 90\r\nsignal = 2\r\n", "# note\ngrace = \"1m30s\"\nsignal = 'sigint'\n", "grace = 90.0\nsignal = '2'",
	} {
		c, err := load(t, text)
		if plan := c.Policy(); err != nil || plan.Grace != 90*time.Second || plan.Signal != job.Int || plan.Timeout != time.Minute {
			t.Errorf("%q: got %+v, %v", text, plan, err)
		}
	}
}

func TestAnErrorNamesItsLine(t *testing.T) {
	for text, want := range map[string]string{
		"\ngrase = 1":                          `line 2: unknown key "grase"`,
		"\n\ngrace = 'soon'":                   `line 3: "soon" is not a duration`,
		"\nshared_daemons = [\n'a', '/bin/b']": "line 2: shared_daemons takes the names",
		"[[table]]\n[[table]]\nended = []":     "line 3: ended has",
		"\ntable = [{ended = [' ']}]":          "line 2: ended has",
		"watch.max_stops = -1":                 "line 1: max_stops",
		"[[table]]\nended = ['a, b']":          "line 2: ended takes one status",
		"shared_daemons = ['sleep 9']":         "line 1: shared_daemons",
		"grace =":                              "line 1",
		"grace = -1":                           "not between",
		"grace = 1e30":                         "not between",
		"signal = 'NOPE'":                      "unknown signal",
		strings.Repeat("#", 2<<20):             "limit of 1 MiB",
	} {
		if _, err := load(t, text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.20q: got %v, want %s", text, err, want)
		}
	}
}

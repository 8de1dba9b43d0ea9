package ray

import (
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/quench-run/quench/internal/job"
)

// tokensSent returns the headers that a dashboard has got after one question.
func tokensSent(t *testing.T, asks bool, find func(address string) dashboard) string {
	t.Helper()
	var got []string
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		got = append(got, r.Header.Get("Authorization"))
		if asks && r.Header.Get("Authorization") == "" {
			w.WriteHeader(http.StatusUnauthorized)
		}
	}))
	find(strings.TrimPrefix(server.URL, "http://")).session(t.Context())
	server.Close()
	return strings.Join(got, "")
}

func TestATokenGoesOnlyWhereItsOwnUserHasPointed(t *testing.T) {
	if _, err := os.Stat("/proc/self/ns/pid"); err != nil {
		t.Skip("needs Linux")
	}
	home := t.TempDir()
	_ = os.Mkdir(home+"/.ray", 0o700)
	for name, text := range map[string]string{".ray/auth_token": "mine\n", "other": " other \n"} {
		if err := os.WriteFile(filepath.Join(home, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	t.Setenv("HOME", home)
	t.Setenv("RAY_AUTH_TOKEN", "")
	t.Setenv("RAY_AUTH_TOKEN_PATH", "")
	given := func(address string) dashboard { return New(address, table{}).given() }
	raylet := func(uid int, env string) func(string) dashboard {
		return func(address string) dashboard {
			p := &job.Process{ID: job.ID{PID: os.Getpid()}, UID: uid, Env: job.Environ(env), Args: []string{"raylet", "--webui=" + address}}
			d, _ := New("", table{}).dashboardOf(p)
			return d
		}
	}
	check := func(name string, asks bool, find func(string) dashboard, want string) {
		if got := tokensSent(t, asks, find); got != want {
			t.Errorf("%s: got %q", name, got)
		}
	}
	me := os.Geteuid()
	check("not asked for", false, given, "")
	check("the default file", true, given, "Bearer mine")
	t.Setenv("RAY_AUTH_TOKEN_PATH", home+"/other")
	check("a named file", true, given, "Bearer other")
	t.Setenv("RAY_AUTH_TOKEN", "variable")
	check("the variable", true, given, "Bearer variable")
	check("my raylet", true, raylet(me, "HOME="+home), "Bearer mine")
	check("another's raylet", true, raylet(me+1, ""), "")
	check("another's raylet that names my file", true, raylet(me+1, "HOME="+home), "")
	check("another's raylet with its own token", true, raylet(me+1, "RAY_AUTH_TOKEN=theirs"), "Bearer theirs")
}

func TestDeadActorsAreNeverAskedFor(t *testing.T) {
	var states []string
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		states = append(states, r.FormValue("filter_predicates")+r.FormValue("filter_values"))
		_, _ = w.Write([]byte(`{"result":true}`))
	}))
	_, err := dashboard{base: server.URL}.liveActors(t.Context())
	server.Close()
	want := []string{"=ALIVE", "=DEPENDENCIES_UNREADY", "=PENDING_CREATION", "=RESTARTING"}
	if got := slices.Compact(slices.Sorted(slices.Values(states))); err != nil || !slices.Equal(got, want) {
		t.Errorf("got %v, %v", got, err)
	}
}

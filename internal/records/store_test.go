package records

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quench-run/quench/internal/job"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Every field of every released format must survive a load and a save.
func TestFormat1OpensWhole(t *testing.T) {
	stored, err := os.ReadFile("testdata/format1.json")
	must(t, err)
	store := New(Files{}, os.Geteuid(), t.TempDir(), "gpu7")
	must(t, os.MkdirAll(store.Dir(), 0o700))
	path := filepath.Join(store.Dir(), "train@0123456789ab+ended.json")
	// A record counts only if its file is its user's.
	stored = regexp.MustCompile(`"uid": ?1000`).ReplaceAll(stored, fmt.Append(nil, `"uid":`, os.Geteuid()))
	must(t, os.WriteFile(path, stored, 0o600))
	run, err := store.Load("train@0123456789ab")
	must(t, err)
	must(t, store.Save(run))
	saved, err := os.ReadFile(path)
	must(t, err)
	wantWithin(t, "record", stored, saved)
}

func TestStopFormat1OpensWhole(t *testing.T) {
	stored, err := os.ReadFile("testdata/stop1.json")
	must(t, err)
	store := New(Files{}, os.Geteuid(), t.TempDir(), "gpu7")
	path := filepath.Join(store.Dir(), "owed", "f9741b4d72965cf80411b27b9a620aac.json")
	must(t, os.MkdirAll(filepath.Dir(path), 0o700))
	must(t, os.WriteFile(path, stored, 0o600))
	stop, err := store.LoadStop("slurm", "123")
	must(t, err)
	must(t, store.SaveStop(stop))
	saved, err := os.ReadFile(path)
	must(t, err)
	wantWithin(t, "stop", stored, saved)
}

func wantWithin(t *testing.T, where string, want, got json.RawMessage) {
	t.Helper()
	var wantFields, gotFields map[string]json.RawMessage
	var wantItems, gotItems []json.RawMessage
	switch {
	case json.Unmarshal(want, &wantFields) == nil && json.Unmarshal(got, &gotFields) == nil:
		for key, value := range wantFields {
			wantWithin(t, where+"."+key, value, gotFields[key])
		}
	case json.Unmarshal(want, &wantItems) == nil && json.Unmarshal(got, &gotItems) == nil && len(wantItems) == len(gotItems):
		for i := range wantItems {
			wantWithin(t, where+"[]", wantItems[i], gotItems[i])
		}
	case string(want) != string(got):
		t.Errorf("%s: got %s, want %s", where, got, want)
	}
}

func TestANewerFormatIsRefusedAndKept(t *testing.T) {
	store := New(Files{}, os.Geteuid(), t.TempDir(), "host")
	must(t, store.Save(job.Run{ID: "old@1", UID: os.Geteuid()}))
	must(t, os.WriteFile(store.path("new@1", openSuffix), []byte(`{"version":99,"id":"new@1"}`), 0o600))
	must(t, store.Prune(0))
	if runs, err := store.List(Query{}); len(runs) != 1 || err == nil || !strings.Contains(err.Error(), "newer quench") {
		t.Errorf("got %v, %v", runs, err)
	}
}

type slowDisk struct{ Files }

func (d slowDisk) Read(path string, limit int64) ([]byte, int, error) {
	time.Sleep(5 * time.Millisecond)
	return d.Files.Read(path, limit)
}

func TestMoreStopsThanOneDeadlineAllowsAreAllRead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const count = 500
		store := New(slowDisk{}, os.Geteuid(), t.TempDir(), "host")
		for i := range count {
			must(t, store.SaveStop(job.StopRecord{Authority: "slurm", Job: fmt.Sprint(i)}))
		}
		if stops, err := store.Stops(); len(stops) != count || err != nil {
			t.Errorf("read %d of %d: %v", len(stops), count, err)
		}
	})
}

func TestExactlyOneClaimWins(t *testing.T) {
	store := New(Files{}, os.Geteuid(), t.TempDir(), "host")
	must(t, store.IssueTicket("a@1"))
	var wins atomic.Int32
	var all sync.WaitGroup
	for pid := range 20 {
		all.Go(func() {
			claim, err := store.ClaimTeardown("a@1", job.ID{PID: pid + 1})
			if claim.Won {
				wins.Add(1)
			} else if err != nil || claim.By.PID == 0 {
				t.Errorf("a loser was not told who won: %+v, %v", claim, err)
			}
		})
	}
	if all.Wait(); wins.Load() != 1 {
		t.Errorf("%d claims won", wins.Load())
	}
}

func TestTidyRemovesOnlyDebris(t *testing.T) {
	store := New(Files{}, os.Geteuid(), t.TempDir(), "host")
	must(t, os.MkdirAll(store.Dir(), 0o700))
	stays := map[string]bool{
		"open@1.json": true, "open@1+teardown": true, "open@1+claimed-1-2": true, "open@1.json+7.tmp": false,
		"done@1+ended.json": true, "done@1+output.log": true, "done@1.json": false, "done@1+claimed-1-2": false,
		"unborn@1+teardown": false, "live@1+teardown": true, "notes.tmp": true,
	}
	for name := range stays {
		must(t, os.WriteFile(store.Dir()+"/"+name, nil, 0o600))
	}
	must(t, store.Tidy(func(id job.RunID, _ time.Time) bool { return id != "live@1" }))
	for name, want := range stays {
		if _, err := os.Stat(store.Dir() + "/" + name); (err == nil) != want {
			t.Errorf("%s: stays is %v, want %v", name, err == nil, want)
		}
	}
}

package engines

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/quench-run/quench/internal/job"
)

func TestOnlyAWholeListOfThisNodeEndsAPod(t *testing.T) {
	const (
		node    = `{"status": {"nodeInfo": {"bootID": "boot"}}}`
		empty   = `{"kind": "PodList", "items": []}`
		more    = `{"kind": "PodList", "metadata": {"continue": "next"}, "items": []}`
		having  = `{"kind": "PodList", "items": [{"metadata": {"uid": "u-1", "namespace": "n", "name": "p"%}}]}`
		refused = ""
	)
	with := func(field string) string { return strings.Replace(having, "%", field, 1) }
	for name, c := range map[string]struct {
		uid     string
		answers []string
		want    job.Verdict
	}{
		"listed":                  {"u-1", []string{node, with("")}, job.Wanted},
		"on the second page":      {"u-1", []string{node, more, with("")}, job.Wanted},
		"within its grace":        {"u-1", []string{node, with(`, "deletionTimestamp": "2999-01-01T00:00:00Z"`)}, job.Wanted},
		"past its grace":          {"u-1", []string{node, with(`, "deletionTimestamp": "2001-01-01T00:00:00Z"`)}, job.Ended},
		"absent":                  {"u-1", []string{node, more, empty}, job.Ended},
		"a successor of its name": {"u-2", []string{node, with("")}, job.Ended},
		"a page is refused":       {"u-1", []string{node, more, refused}, job.Unknown},
		"a page is cut short":     {"u-1", []string{node, empty[:20]}, job.Unknown},
		"a proxy's answer":        {"u-1", []string{node, `{}`}, job.Unknown},
		"another machine":         {"u-1", []string{strings.Replace(node, `"boot"`, `"other"`, 1), empty}, job.Unknown},
		"static":                  {"abc", []string{node, empty}, job.Unknown},
	} {
		answers := make(chan string, len(c.answers))
		for _, answer := range c.answers {
			answers <- answer
		}
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			answer := <-answers
			if answer == refused {
				w.WriteHeader(http.StatusGone)
			}
			_, _ = io.WriteString(w, answer)
		}))
		list := listPods(t.Context(), api{base: server.URL, transport: &http.Transport{}}, "n1", "boot")
		server.Close()
		if got := list.state(c.uid, time.Now()).Answer; got.Verdict != c.want {
			t.Errorf("%s: got %+v, want %s", name, got, c.want)
		}
	}
}

func TestWhichContainersOfAPodAreNotRestarted(t *testing.T) {
	const text = `{"metadata": {"uid": "u-1"%s}, "spec": {"restartPolicy": %q, "containers": [{"name": "main"}],
		"initContainers": [{"name": "init"}, {"name": "side", "restartPolicy": "Always"}]},
		"status": {"containerStatuses": [{"name": "main", "containerID": "c://main"}],
		"initContainerStatuses": [{"name": "init", "containerID": "c://init"}, {"name": "side", "containerID": "c://side"}]}}`
	for _, c := range []struct{ deletion, policy, want string }{
		{"", "Always", ""}, {"", "Never", "main init"},
		{`, "deletionTimestamp": "2999-01-01T00:00:00Z"`, "Always", "main init side"},
	} {
		var p pod
		if err := json.Unmarshal(fmt.Appendf(nil, text, c.deletion, c.policy), &p); err != nil {
			t.Fatal(err)
		}
		state := podList{pods: []pod{p}}.state("u-1", time.Now())
		if got := strings.Join(state.Final, " "); got != c.want || state.Revives != (c.want == "") {
			t.Errorf("%+v: got %+v", c, state)
		}
	}
}

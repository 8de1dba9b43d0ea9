package attribute

import (
	"testing"

	"github.com/quench-run/quench/internal/job"
)

func TestAClientNamesItsContainerAsEnginesAllow(t *testing.T) {
	for word, want := range map[string]bool{"ours": true, "/ours": true, "66bc": true, "66b": false, "theirs": false} {
		client := &job.Process{Comm: "docker", Args: []string{"docker", "attach", word}}
		if got := JoinsContainer(client, "66bcbd8a0123456789", "ours"); got != want {
			t.Errorf("%s: got %v", word, got)
		}
	}
}

func TestOnlyAStartThatAttachesJoins(t *testing.T) {
	for option, want := range map[string]bool{"-a": true, "-ai": true, "--attach=true": true, "--interactive": true, "--": false} {
		if got := Joins(&job.Process{Comm: "docker", Args: []string{"docker", "start", option, "api"}}); got != want {
			t.Errorf("%s: got %v", option, got)
		}
	}
}

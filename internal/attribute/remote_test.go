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

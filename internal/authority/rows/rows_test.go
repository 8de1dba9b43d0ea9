package rows

import (
	"testing"

	"github.com/quench-run/quench/internal/job"
)

func TestEachClaimKeyOfAStatusCommandHasItsOwnRecords(t *testing.T) {
	identities := map[string]bool{}
	for _, match := range []string{"claim", "claim:a", "claim:b"} {
		table, err := Open(job.Table{StatusCommand: "./status", Match: match}, nil)
		if err != nil {
			t.Fatal(err)
		}
		identities[table.Traits().Identity] = true
	}
	if len(identities) != 3 || !identities["./status"] {
		t.Errorf("got the identities %v", identities)
	}
}

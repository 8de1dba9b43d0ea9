package fleet

import (
	"bytes"
	"strings"
	"testing"
	"testing/synctest"
)

func TestANodeIsSilentUntilItHasSeenTheJob(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out bytes.Buffer
		err := Serve(strings.NewReader("{}\n"), &out, func(_ []byte, begun func()) []byte {
			synctest.Wait()
			if out.Len() > 0 {
				t.Errorf("before its look, the node said %q", &out)
			}
			begun()
			synctest.Wait()
			if !strings.Contains(out.String(), kindAlive) {
				t.Errorf("after its look, the node said %q", &out)
			}
			return nil
		})
		if err != nil {
			t.Fatal(err)
		}
	})
}

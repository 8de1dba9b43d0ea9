package child

import "testing"

func TestAFailureIsToldByItsFirstLineThatIsNoWarning(t *testing.T) {
	for said, want := range map[string]string{
		"refused\nand more\n": "refused",
		"WARNING: GSI is on\nFor details, see the manual\nalready marked for removal\n": "already marked for removal",
		"WARN[0000] no systemd\nError: no such container\n":                             "Error: no such container",
		"Warning: this is all\n": "Warning: this is all",
	} {
		if got := (Result{Code: 1, Stderr: []byte(said)}).Err("tool").Error(); got != "tool exited with 1: "+want {
			t.Errorf("%q: got %s", said, got)
		}
	}
}

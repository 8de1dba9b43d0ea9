package rows

import "testing"

func TestWhichReplicasAreBelieved(t *testing.T) {
	const readOnly, writable = false, true
	for _, c := range []struct {
		name           string
		writable       bool
		streaming, lag string
		believed       bool
	}{
		{"a current replica", readOnly, "Yes", "0", true},
		{"one that lags", readOnly, "Yes", "40", false},
		{"one that is cut off", readOnly, "Connecting", "", false},
		{"a current one without read_only", writable, "Yes", "0", true},
		{"one that lags without read_only", writable, "Yes", "40", false},
		{"one that receives and does not apply", writable, "Yes", "", false},
		{"one that has been promoted", writable, "No", "", true},
		{"one of two primaries, whose peer is down", writable, "Connecting", "", true},
	} {
		status := answer{columns: []string{"Slave_IO_Running", "Seconds_Behind_Master"}, rows: [][]string{{c.streaming, c.lag}}}
		if err := replicaCurrent(status, c.writable); (err == nil) != c.believed {
			t.Errorf("%s: got %v, want believed %v", c.name, err, c.believed)
		}
	}
}

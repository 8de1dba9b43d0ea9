package proc

import "testing"

func TestWhatCarriesAnSSHMastersConnection(t *testing.T) {
	const in, out, other = "pipe:[1]", "pipe:[2]", "pipe:[3]"
	between := openFiles{input: in, pipes: []string{out}}
	master := ssh{ends: []pipeEnd{{in, true}, {out, false}}}
	for _, c := range []struct {
		name string
		all  []ssh
		want bool
	}{
		{"a master writes its input and reads its output", []ssh{master}, true},
		{"a client writes elsewhere meanwhile", []ssh{master, {output: other}}, true},
		{"it is in the middle of two clients' pipeline", []ssh{master, {output: in}}, false},
		{"a master only feeds it", []ssh{{ends: master.ends[:1]}}, false},
		{"one master feeds it, and another reads it", []ssh{{ends: master.ends[:1]}, {ends: master.ends[1:]}}, false},
		{"a master has the same ends as it", []ssh{{ends: []pipeEnd{{in, false}, {out, true}}}}, false},
		{"there is no master", nil, false},
	} {
		if got := isProxy(between, c.all); got != c.want {
			t.Errorf("%s: isProxy is %v", c.name, got)
		}
	}
}

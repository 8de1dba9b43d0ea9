package fleet

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/quench-run/quench/internal/skips"
)

func TestRangesAgreeWithSlurm(t *testing.T) {
	// scontrol 22.05 refuses a suffix, which later versions and pdsh accept,
	// and a range that is within our limit; and it misreads two patterns.
	differs := map[string]int{"n[1-2]-ib": 2, "n[1-2].example.com": 2, "n[1-100000]": 100000, "n[1-": -1, "(null)": -1}
	for line := range strings.Lines(string(skips.Capture(t, "schedulers/hostlists.tsv"))) {
		cells := strings.Split(line, "\t")
		got, err := Expand(cells[0])
		if count, ok := differs[cells[0]]; ok {
			if (err != nil) != (count < 0) || len(got) != max(count, 0) {
				t.Errorf("%s: got %d hosts, %v", cells[0], len(got), err)
			}
		} else if want := strings.Fields(cells[1]); (err != nil) != strings.Contains(cells[3], "Invalid") ||
			!slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(want))) {
			t.Errorf("%s: got %v, %v; want %v", cells[0], got, err, want)
		}
	}
}

func TestHostfilesAsPeopleHaveThem(t *testing.T) {
	for text, want := range map[string]string{
		"# all\r\nn1\r\n\r\n  n1 # again\r\nn2":                                "n1 n2",
		"n1 slots=4 max_slots=8\nn2\tslots = 4\nn3:8\nn4:2:ifhn=x":             "n1 n2 n3 n4",
		"n1 4 all.q@n1 UNDEFINED\nn2/0*4\rn3":                                  "n1 n2 n3",
		"n1.a.org\nN1\nn1-hsn0\nn1.b.org\nn2\nn2.a.org":                        "n1.a.org n1.b.org n2",
		"10.0.0.1\n10.0.0.2:4\nfe80::1\n[2001:db8::2]:4\nme@10.0.0.1":          "10.0.0.1 10.0.0.2 fe80::1 2001:db8::2 me@10.0.0.1",
		"n[01-03,7] slots=2\nme@m[1-2]:4\na,b":                                 "n01 n02 n03 n7 me@m1 me@m2 a b",
		"a 4 b 4\n4 c\nd 4 me@e 4":                                             "a b c d me@e",
		"16*a\n8*b:8*c\nd*4\ne/0*4+f/0*4\ng/0-3,5-7+h/1\ni:ppn=2+j:ppn=2":      "a b c d e f g h i j",
		"a 8 q@a <NULL>\nb 2048 q@b.org 0,0:0,1\nc 1 q@c\nd:2 binding=map=0,3": "a b c d",
		"a port=2222\na slots=4 port=2223\na\nA Port = 2222":                   "ssh://a:2222 ssh://a:2223 a",
		"a username=x\na user-name=y port=2\nb:4 user=x\nc:4:user=x":           "x@a ssh://y@a:2 x@b x@c",
		"n[1-2],m port=2\n::2 port=2\nssh://x@[::3]:2\nssh://b":                "ssh://n1:2 ssh://n2:2 ssh://m:2 ssh://[::2]:2 ssh://x@[::3]:2 b",
		"rank 0=n1 slot=0\nrank 1 = n2 slot=1:0-3":                             "n1 n2",
		strings.Repeat("n[1-2]\n", 200000):                                     "n1 n2",
	} {
		if got, err := parseHostfile(text); err != nil || strings.Join(got, " ") != want {
			t.Errorf("%.60q: got %v, %v", text, got, err)
		}
	}
}

func TestABadLineIsNamed(t *testing.T) {
	for line, want := range map[string]string{
		"-oProxyCommand=x": "starts with -", "me@-x": "starts with -", "n1 -v": "starts with -", "n1;reboot": "not a host", "$(id)": "not a host",
		"a port=0": "not a port", "a port=": "not a port", "a port=1 port=2": "two ports", "x@a user=y": "two users", "a user=-x": "not a user",
		"a:2222": "port=2222", "a 2222": "port=2222", "a prot=22": "not known", "a slots=4 b": "its own", "a slots=4,b": "not a count",
		"a b port=2": "which host", "a:b": "neither", "a user=": "not a user", "10.0.0.0/24": "network", "rank 0=+n1": "not a host", "^a": "not a host",
		"n[3-1]": "bad range", "n[1-": "no ]", "slots=4": "not a host", ":4": "missing", "n\x00": "not a host", strings.Repeat("x", 400): "too long",
		"n[1-100000]": "more than", "n[0-999999999999]": "more than", "a[1-999]b[1-999]c[1-999]d[1-999]e[1-999]f[1-999]g[1-999]": "more than",
	} {
		if _, err := parseHostfile("good\n\n" + line); err == nil || !strings.Contains(err.Error(), "line 3") || !strings.Contains(err.Error(), want) {
			t.Errorf("%.40q: got %v", line, err)
		}
	}
}

func FuzzNoHostIsAnOptionOrHasShellSyntax(f *testing.F) {
	f.Add("n[1-2]x slots=1\nme@[::1]:2\nfe80::1%eth0")
	f.Fuzz(func(t *testing.T, text string) {
		hosts, _ := parseHostfile(text)
		for _, host := range hosts {
			if login := parseAddress(host).login(); login == "" || login[0] == '-' || strings.ContainsAny(host, " \t\n'\"`$;&|<>()*?\\") {
				t.Errorf("got %q", host)
			}
		}
	})
}

func TestBothFormsOfQstat(t *testing.T) {
	const table = `Job ID   Username Queue Jobname SessID NDS TSK Memory Time  S Time
-------- -------- ----- ------- ------ --- --- ------ ----- - -----
7.pbs    me       work  train   1234   2   8   --     01:00 R 00:05 a/0*4+b/0*4
8.pbs    me       work  later   --     1   4   --     01:00 Q --    --
`
	const attributes = "Job Id: 7.pbs\n    job_state = R\n    exec_host = a/0*4+\n\tb/0*4\n\nJob Id: 8.pbs\n    job_state = Q\n"
	for _, text := range []string{table, attributes} {
		if got := fmt.Sprint(parseQstat(text)); got != "[{7.pbs [a b]}]" {
			t.Errorf("got %s", got)
		}
	}
}

func TestANamesakeInAnotherDomainIsNotTakenForThisNode(t *testing.T) {
	d := Discovery{Host: "gpu01"}
	for hosts, want := range map[string]string{"gpu01.a n1": "n1", "ssh://gpu01:22 ssh://gpu01:2222": "ssh://gpu01:2222", "gpu01.a gpu01.b n1": "gpu01.a gpu01.b n1"} {
		if got := strings.Join(d.Remote(strings.Fields(hosts)), " "); got != want {
			t.Errorf("%s: got %s", hosts, got)
		}
	}
}

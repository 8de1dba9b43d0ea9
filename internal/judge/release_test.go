package judge

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/quench-run/quench/internal/job"
)

const mib = int64(1 << 20)

// device reads "USED CLIENT...", in MiB, where each client is PID:MIB and a figure may be "?".
// PIDs below 10 are the job's, those below 100 are neighbours', and the rest are no process here.
func device(index int, text string, jobLives bool) job.Device {
	figure := func(text string) *int64 {
		n, err := strconv.ParseInt(text, 10, 64)
		if err != nil {
			return nil
		}
		return new(n * mib)
	}
	words := strings.Fields(text)
	d := job.Device{
		Index: index, UUID: fmt.Sprint("GPU-", index), Nodes: []string{fmt.Sprint("/dev/gpu", index)},
		Used: figure(words[0]), IdleLevel: 128 * mib, Listed: true,
	}
	for _, word := range words[1:] {
		number, bytes, _ := strings.Cut(word, ":")
		pid, _ := strconv.Atoi(number)
		client := job.Client{PID: pid, Bytes: figure(bytes), Compute: true}
		if pid < 10 && jobLives || pid >= 10 && pid < 100 {
			client.Holder = job.ID{PID: pid}
		}
		d.Clients = append(d.Clients, client)
	}
	return d
}

// reading reads devices that are separated by "|".
func reading(text string, jobLives bool) (r job.Reading) {
	for i, part := range strings.Split(text, "|") {
		r.Devices = append(r.Devices, device(i, part, jobLives))
	}
	return r
}

// holding returns a member that has every device open.
func holding(pid, parent int) job.Member {
	holds := []job.Hold{{Node: "/dev/gpu0"}, {Node: "/dev/gpu1"}, {Node: "/dev/gpu2"}}
	return job.Member{Process: &job.Process{ID: job.ID{PID: pid}, PPID: parent, Holds: holds}}
}

func TestReleases(t *testing.T) {
	one := []job.Member{holding(2, 1)}
	family := []job.Member{holding(2, 1), holding(3, 2), holding(4, 3)}
	withOrphan := []job.Member{holding(2, 1), holding(5, 1)}
	for name, c := range map[string]struct {
		members []job.Member
		// lives has the readings while the job lived, separated by ">".
		lives, after, want string
	}{
		"all is freed":                          {one, "9020 2:9000", "20", "gone 9000"},
		"only the list changes":                 {one, "9000 2:9000", "9000", "gpu-held ?"},
		"a small job's memory stays":            {one, "100 2:100", "100", "gpu-held ?"},
		"a part stays":                          {one, "9000 2:9000", "700", "gpu-held 8300"},
		"it is still listed":                    {one, "9100 2:9100", "9000 2:9000", "gpu-held 100"},
		"a neighbour inherits it":               {one, "9500 2:9000 10:500", "9500 10:9500", "gone 0 pid 10"},
		"a neighbour grows a little":            {one, "9500 2:9000 10:500", "1500 10:1500", "gone 8000 pid 10"},
		"a neighbour's fall is not the job's":   {one, "14000 2:9000 10:5000", "1000 10:1000", "gone 9000"},
		"a neighbour's fall excuses nothing":    {one, "19000 2:9000 10:10000", "10000 10:1000", "gpu-held ?"},
		"a neighbour has ended too":             {one, "18000 2:9000 10:9000", "9000", "unverified ?"},
		"more stays than that neighbour had":    {one, "10000 2:9000 10:1000", "9000", "gpu-held ?"},
		"one GPU does not excuse another":       {one, "9000 2:9000|700 2:700", "0|700", "gpu-held 9000"},
		"another container's memory was there":  {one, "14000 2:9000|7000", "5000|30000", "gone 9000"},
		"someone else's leak was there":         {family, "14000 3:9000 500:5000", "5000 500:5000", "gone 9000"},
		"an orphan may keep that leak":          {withOrphan, "9000 2:9000|5000 500:5000", "0|5000 500:5000", "unverified 9000"},
		"an orphan kept that leak":              {withOrphan, "9000 2:9000|5000 500:5000", "0|0", "gone 14000"},
		"host PIDs":                             {one, "9000 500:9000", "0", "gone 9000"},
		"host PIDs, and another stays":          {one, "9000 500:9000|700 501:700", "0|700 501:700", "unverified 9000"},
		"a host PID leaves only the list":       {one, "9000 500:9000", "9000", "gpu-held ?"},
		"it only opened an idle device":         {one, "87", "87", "gone 0"},
		"it only opened a busy one":             {one, "9000 10:9000", "12000 10:12000", "gone 0"},
		"no list, and a fall short of idle":     {one, "9100", "9000", "unverified 100"},
		"no reading before":                     {one, "", "5030 10:5000", "gone ?"},
		"no reading before, and memory stays":   {one, "", "9000", "unverified ?"},
		"unified memory":                        {one, "? 2:9000", "?", "gone 9000"},
		"no figure for a process":               {one, "10500 2:?", "1500", "gone 9000"},
		"no figure for a process, and no fall":  {one, "10500 2:?", "10500", "unverified ?"},
		"figures that overlap":                  {one, "9000 2:9000 10:500", "600 10:500", "gone 8400"},
		"a rank's memory left the list earlier": {family, "9500 2:500 3:9000>9500 2:500>9500 2:500", "9000", "gpu-held 500"},
		"and was released at the end":           {family, "9500 2:500 3:9000>9500 2:500", "0", "gone 9500"},
		"a container came while it ran":         {one, "9000 2:9000>14000 2:9000>14000 2:9000", "5000", "unverified 9000"},
		"and went again":                        {one, "9000 2:9000>14000 2:9000", "0", "gone 14000"},
		"a container came to another GPU":       {one, "9000 2:9000|0>9000 2:9000|5000", "0|5000", "gone 9000"},
		"a container that was there grew":       {one, "14000 2:9000", "7000", "unverified 7000"},
		"all stays beside a container":          {one, "14000 2:9000", "14000", "gpu-held ?"},
		"it used another GPU only at the end":   {one, "500 2:500|0", "0|40000", "unverified 500"},
		"a PID that is new and dead has it":     {one, "9000 2:9000", "9000 500:9000", "unverified ?"},
		"a neighbour has died":                  {one, "9500 2:9000 10:500", "500 10:500", "gone 9000"},
		"its GPU has vanished":                  {one, "0|9000 2:9000", "0", "unverified ?"},
	} {
		claim := Claim(nil, c.members)
		for text := range strings.SplitSeq(c.lives, ">") {
			if text != "" {
				claim = Before(*claim, c.members, reading(text, true))
			}
		}
		after := reading(c.after, false)
		release := Released(Late(*claim, after), after)
		got := string(release.Outcome) + " ?"
		if release.Freed != nil {
			got = fmt.Sprint(release.Outcome, " ", *release.Freed/mib)
		}
		for _, note := range release.Notes {
			got += " " + strings.Join(strings.Fields(note)[:2], " ")
		}
		if got != c.want {
			t.Errorf("%s: got %q, want %q; %s", name, got, c.want, release.Why)
		}
	}
}

// This is a claim as release 17af689 stored it.
func TestAClaimWithoutTheNewerFiguresIsStillJudged(t *testing.T) {
	claim := job.GPUClaim{
		Holders: []job.ID{{PID: 2}}, Nodes: []string{"/dev/gpu0"},
		Shares:    []job.Share{{Device: "GPU-0", PID: 2, Bytes: new(9000 * mib)}},
		Baselines: []job.Baseline{{Device: "GPU-0", Unexplained: new(1000 * mib)}},
	}
	if r := Released(claim, reading("1500 10:500", false)); r.Outcome != job.Gone || *r.Freed != 9000*mib || len(r.Notes) > 0 {
		t.Errorf("got %+v", r)
	}
	if r := Released(claim, reading("10000", false)); r.Outcome != job.GPUHeld {
		t.Errorf("got %+v", r)
	}
}

func TestAFallIsCountedOnce(t *testing.T) {
	part := func(host string, freed, before, used int64) job.Receipt {
		fall := job.Fall{Host: host, Device: "GPU-0", Freed: freed, Before: &before, Used: &used}
		return job.Receipt{Outcome: job.Gone, GPUFreed: &freed, GPUs: []job.Fall{fall}}
	}
	for want, parts := range map[int64][]job.Receipt{
		90:  {part("", 90, 90, 0), part("", 90, 90, 0), part("", 90, 90, 0)},
		70:  {part("", 40, 100, 60), part("", 30, 100, 30)},
		180: {part("a", 90, 90, 0), part("b", 90, 90, 0)},
		95:  {part("", 90, 90, 0), {Outcome: job.Gone, GPUFreed: new(int64(5))}},
	} {
		if got := *Receipt("", OfParts(false, parts)).GPUFreed; got != want {
			t.Errorf("got %d, want %d", got, want)
		}
	}
}

func TestASampleForgetsOnlyWhatWasReleased(t *testing.T) {
	first, second := []job.Member{holding(2, 1)}, []job.Member{holding(3, 1)}
	claim := *Before(*Claim(nil, first), first, reading("9000 2:9000", true))
	if Sampled(claim, nil, reading("0", false)) != nil || Sampled(claim, nil, reading("9000", false)) == nil {
		t.Error("with no holder left, the claim must last as long as the memory")
	}
	if NewHolder(&claim, append(first, holding(4, 2))) || !NewHolder(&claim, second) {
		t.Error("a fork is no new holder, and a stranger to the claim is")
	}
	next := Sampled(*Claim(&claim, second), second, reading("9500 3:500", true))
	if !slices.Equal(next.Holders, []job.ID{{PID: 3}}) || Released(*next, reading("9000", false)).Outcome != job.GPUHeld {
		t.Errorf("got %+v", next)
	}
}

func TestBalances(t *testing.T) {
	for text, want := range map[string]string{
		"0":                    "0 + 0 + 0",
		"87":                   "87 + 0 + 0",
		"9020 10:9000":         "20 + 9000 + 0",
		"30030 10:30":          "0 + 30 + 30000 dirty",
		"9720 10:9000 500:700": "20 + 9000 + 700 dirty",
		"? 10:9000":            "? + 9000 + ?",
		"? 500:700":            "? + 0 + 700 dirty",
		"9000 10:?":            "? + 0 + ?",
		"9000 500:?":           "0 + 0 + 9000 dirty",
	} {
		show := func(n *int64) string {
			if n == nil {
				return "?"
			}
			return fmt.Sprint(*n / mib)
		}
		d := device(0, text, true)
		b := d.Balance()
		got := show(b.Idle) + " + " + show(&b.Explained) + " + " + show(b.Unexplained)
		if b.Dirty {
			got += " dirty"
		}
		if free := Occupied(job.Occupancy{Device: d, Balance: b}) == ""; got != want || free == b.Dirty {
			t.Errorf("%s: got %q (free: %v), want %q", text, got, free, want)
		}
	}
}

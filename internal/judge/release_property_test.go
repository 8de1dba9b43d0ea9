package judge

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/quench-run/quench/internal/job"
)

// naming is how the simulated driver names processes.
type naming int

const (
	byOurPIDs naming = iota
	byHostPIDs
	byNothing
)

// allocation is one process's memory on one device.
type allocation struct {
	pid, device int
	bytes       int64
	ofJob       bool
	// unlisted means that it is in no list, as another container's is, or that of a process which has died.
	unlisted bool
}

// card is a simulated machine that knows whose all memory is.
type card struct {
	*rand.Rand
	idle     []int64
	naming   naming
	memory   []allocation
	members  []job.Member
	jobLives bool
}

func (c *card) size() int64 { return int64(300+c.IntN(9000)) * mib }

func drawCard(seed uint64) *card {
	c := &card{Rand: rand.New(rand.NewPCG(seed, 0)), jobLives: true}
	c.naming = []naming{byOurPIDs, byOurPIDs, byHostPIDs, byNothing}[c.IntN(4)]
	for range 1 + c.IntN(3) {
		c.idle = append(c.idle, []int64{0, 35, 87}[c.IntN(3)]*mib)
	}
	c.members = []job.Member{holding(2, 1)}
	for rank := range c.IntN(4) {
		c.members = append(c.members, holding(3+rank, 2))
		c.memory = append(c.memory, allocation{pid: 3 + rank, device: c.IntN(len(c.idle)), bytes: c.size(), ofJob: true})
	}
	for n := range c.IntN(4) {
		c.memory = append(c.memory, allocation{pid: 10 + n, device: c.IntN(len(c.idle)), bytes: c.size(), unlisted: c.IntN(8) == 0})
	}
	return c
}

func (c *card) read() (r job.Reading) {
	for i, idle := range c.idle {
		d := device(i, fmt.Sprint(idle/mib), false)
		for _, a := range c.memory {
			if a.device != i || a.bytes == 0 {
				continue
			}
			*d.Used += a.bytes + int64(c.IntN(8))*mib
			client := job.Client{PID: a.pid, Bytes: new(a.bytes), Compute: true}
			switch {
			case a.unlisted || c.naming == byNothing:
				continue
			case c.naming == byHostPIDs:
				client.PID += 30000
			case c.jobLives || !a.ofJob:
				client.Holder = job.ID{PID: a.pid}
			}
			d.Clients = append(d.Clients, client)
		}
		r.Devices = append(r.Devices, d)
	}
	return r
}

// step lets the job's memory go, or leave the list, or pass to a neighbour; and lets the listed neighbours change.
// An unlisted neighbour stands still, since nothing can tell its changes from the job's.
func (c *card) step() (grown bool) {
	for i := range c.memory {
		a := &c.memory[i]
		heir := &c.memory[c.IntN(len(c.memory))]
		switch dice := c.IntN(10); {
		case a.bytes == 0 || a.unlisted && !a.ofJob:
		case a.ofJob && dice < 5, !a.ofJob && dice == 0:
			a.bytes = 0
		case a.ofJob && dice < 7:
			a.unlisted = true
		case a.ofJob && dice == 7 && !heir.ofJob && !heir.unlisted && heir.bytes > 0 && heir.device == a.device:
			heir.bytes += a.bytes
			a.bytes = 0
			grown = true
		case !a.ofJob && dice < 3:
			size := c.size()
			grown = grown || size > a.bytes
			a.bytes = size
		}
	}
	return grown
}

func (c *card) sum(of func(allocation) bool) (sum int64) {
	for _, a := range c.memory {
		if of(a) {
			sum += a.bytes
		}
	}
	return sum
}

func TestTheVerdictFollowsTheMemory(t *testing.T) {
	ofJob := func(a allocation) bool { return a.ofJob }
	seen := map[job.Outcome]int{}
	for seed := range uint64(5000) {
		c := drawCard(seed)
		had := c.sum(ofJob)
		claim := *Claim(nil, c.members)
		readBefore := c.IntN(4) > 0
		if readBefore {
			claim = *Before(claim, c.members, c.read())
		}
		c.jobLives = false
		grown := false
		for poll := range 6 {
			grown = c.step() || grown
			now := c.read()
			claim = Late(claim, now)
			r := Released(claim, now)
			seen[r.Outcome]++
			stays := c.sum(ofJob) > 0
			inTheDark := c.sum(func(a allocation) bool { return !a.ofJob && (a.unlisted || c.naming != byOurPIDs) }) > 0
			measured := c.naming == byOurPIDs && readBefore && had > 0
			const noise = 64 * mib
			fault := ""
			switch {
			case stays && r.Outcome == job.Gone:
				fault = "gone while the job's memory stays"
			case !stays && r.Outcome == job.GPUHeld:
				fault = "held though the job's memory has left"
			case !stays && (measured || !inTheDark) && r.Outcome != job.Gone:
				fault = "not gone though the driver told the truth"
			case measured && job.OrZero(r.Freed) > had-c.sum(ofJob)+noise:
				fault = "more was freed than the job gave back"
			case measured && !stays && !grown && job.OrZero(r.Freed) < had-noise:
				fault = "less was freed than the job had"
			}
			if fault != "" {
				t.Fatalf("seed %d, poll %d: %s\n%+v\n%+v", seed, poll, fault, r, c)
			}
			if r.Outcome == job.Gone {
				break
			}
		}
	}
	if min(seen[job.Gone], seen[job.GPUHeld], seen[job.Unverified]) < 1000 {
		t.Errorf("the seeds do not reach every outcome: %v", seen)
	}
}

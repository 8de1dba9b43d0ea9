package judge

import (
	"strings"
	"testing"
	"time"

	"github.com/quench-run/quench/internal/job"
)

func TestIdleness(t *testing.T) {
	// look is an observation: when, after how much CPU time in all, and what the GPU did.
	type look struct {
		at, cpu time.Duration
		bytes   int64
		work    GPUWork
	}
	const hour, minute, second = time.Hour, time.Minute, time.Second
	var often []look
	for i := range time.Duration(100) {
		often = append(often, look{at: i * second, cpu: i * 30 * time.Millisecond})
	}
	for name, c := range map[string]struct {
		looks []look
		want  string
	}{
		"never seen before":                 {[]look{{at: 9 * hour}}, "not been observed before; ask again in 1h0m0s"},
		"quiet for long enough":             {[]look{{}, {at: hour, cpu: second}}, "passes"},
		"quiet over several looks":          {[]look{{}, {at: 30 * minute}, {at: hour}}, "passes"},
		"quiet for less":                    {[]look{{}, {at: 40 * minute}}, "only 40m0s; ask again in 20m0s"},
		"a short computation in three days": {[]look{{}, {at: 72 * hour, cpu: 20 * second}}, "busy"},
		"busy, and then quiet":              {[]look{{}, {at: hour, cpu: minute}, {at: 90 * minute, cpu: minute}}, "ask again in 30m0s"},
		"a light load, often looked at":     {often, "ask again in 59m59s"},
		"only the GPU works":                {[]look{{}, {at: hour, work: GPUBusy}}, "busy"},
		"the GPU worked in between":         {[]look{{}, {at: minute, work: GPUBusy}, {at: hour}}, "ask again in 1h0m0s"},
		"idle time begins at a quiet look":  {[]look{{work: GPUUnknown}, {at: hour}, {at: 90 * minute}}, "only 30m0s"},
		"its memory has changed":            {[]look{{}, {at: hour, bytes: 1}}, "busy"},
		"the driver cannot tell":            {[]look{{}, {at: hour, work: GPUUnknown}}, "the driver does not say"},
	} {
		var kept *job.Observation
		var a job.Activity
		for _, l := range c.looks {
			now := job.Observe([]*job.Process{{ID: job.ID{PID: 2}, CPU: uint64(l.cpu / job.Tick)}}, l.bytes, uint64(l.at/job.Tick))
			var keep job.Observation
			a, keep = Idleness(kept, now, l.work)
			kept = &keep
		}
		passes, got := Passes(job.Narrowing{Idle: hour}, 0, a)
		if passes {
			got = "passes"
		} else if got == "" {
			got = "busy"
		}
		if !strings.Contains(got, c.want) {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestWhoseWorkItIs(t *testing.T) {
	for _, c := range []struct {
		clients             string
		device, own, others int
		want                GPUWork
	}{
		{"2:500", 0, 0, 0, GPUQuiet}, {"2:500", 90, 0, 0, GPUBusy}, {"2:500", -1, 0, 0, GPUUnknown},
		{"2:500 10:500", 0, 0, 0, GPUQuiet}, {"2:500 10:500", 90, 0, 0, GPUUnknown},
		{"2:500 10:500", 90, 0, 90, GPUQuiet}, {"2:500 10:500", 90, 5, 85, GPUBusy},
		{"500:500", 90, 0, 90, GPUUnknown},
	} {
		d := device(0, "1000 "+c.clients, true)
		if c.device >= 0 {
			d.Utilisation = &c.device
		}
		for i := range d.Clients {
			d.Clients[i].Utilisation = map[bool]int{true: c.own, false: c.others}[d.Clients[i].PID == 2]
		}
		if got := WorkOn(&d, func(id job.ID) bool { return id.PID == 2 }); got != c.want {
			t.Errorf("%+v: got %v", c, got)
		}
	}
}

func TestWorkThatAnMPSServerIsCreditedWithMayBeAnyClients(t *testing.T) {
	d := device(0, "1000 2:500 10:500", true)
	d.Utilisation = new(90)
	d.Clients[1].Name = "nvidia-cuda-mps-server"
	d.Clients[1].Utilisation = 90
	if got := WorkOn(&d, func(id job.ID) bool { return id.PID == 2 }); got != GPUUnknown {
		t.Errorf("got %v", got)
	}
}

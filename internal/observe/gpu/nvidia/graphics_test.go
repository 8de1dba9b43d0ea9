package nvidia

import (
	"fmt"
	"testing"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/skips"
)

const reportText = `
Attached GPUs                             : 2
GPU 00000000:07:00.0
    Processes
        GPU instance ID                   : N/A
        Process ID                        : 12
            Type                          : G
            Name                          : python -c import os
os.fork()
            Used GPU Memory               : 176 MiB
        Process ID                        : 13
            Type                          : C+G
            Name                          : Type : C
            Used GPU Memory               : 500 MiB
        Process ID                        : 14
            Type                          : G
            Name                          : x
            Used GPU Memory               : Not available in WDDM driver model

GPU 00000000:0F:00.0
    Processes                             : None
`

func TestGraphicsClientsJoinTheComputeOnes(t *testing.T) {
	devices := []job.Device{{Bus: "0000:07:00.0", Clients: []job.Client{{PID: 13, Compute: true}}}, {Bus: "0000:0f:00.0"}}
	addGraphics(devices, parseReport([]byte(reportText)))
	got := ""
	for _, c := range append(devices[0].Clients, devices[1].Clients...) {
		got += fmt.Sprintln(c.PID, mib(c.Bytes), c.Compute, c.Graphics)
	}
	if want := "13 ? true true\n12 176 false true\n14 ? false true\n"; got != want {
		t.Errorf("got %s", got)
	}
}

func TestReportCaptures(t *testing.T) {
	describe := func(p reported) string {
		return fmt.Sprint(p.bus, " ", p.row["pid"], " ", p.row["type"], " ", mib(p.mebibytes("used_memory")))
	}
	text := parseReport(skips.Capture(t, "gpu/smi-text/535-8x4090-query.txt"))
	if got := describe(text[1]); got != "0000:21:00.0 2774709 C 21952" {
		t.Errorf("got %q", got)
	}
	for name, want := range map[string]int{
		"418-gtx1660ti": 0, "515-t4-procs": 2, "535-a100-mig": 0, "536-rtx3080-long-names": 5, "580-gb200-4gpu": 0, "595-rtx4000-procs": 4,
	} {
		processes, err := parseXML(skips.Capture(t, "gpu/smi-xml/"+name+".xml"))
		if err != nil || len(processes) != want || want == 4 && describe(processes[3]) != "0000:06:00.0 34626 C+G 183" {
			t.Errorf("%s: got %v, %v", name, processes, err)
		}
	}
}

func FuzzReport(f *testing.F) {
	f.Add([]byte(reportText))
	f.Add([]byte(`<log><gpu id="00000000:07:00.0"><processes><process_info><pid>12</pid><type>G</type>` +
		`<used_memory>4 MiB</used_memory></process_info></processes></gpu></log>`))
	f.Fuzz(func(t *testing.T, output []byte) {
		devices := []job.Device{{Bus: "0000:07:00.0"}}
		fromXML, _ := parseXML(output)
		addGraphics(devices, append(parseReport(output), fromXML...))
		seen := map[int]bool{}
		for _, c := range devices[0].Clients {
			if seen[c.PID] || c.PID < 0 || c.Compute || job.OrZero(c.Bytes) < 0 {
				t.Errorf("got %+v", c)
			}
			seen[c.PID] = true
		}
	})
}

const pmonText = `# gpu         pid   type     sm    mem    enc    dec    jpg    ofa    command
# Idx           #    C/G      %      %      %      %      %      %    name
    0         12     C     97     50      -      -      -      -    python
    0         13     C      -      -      -      -      -      -    42
    0         14     C      0      0     30      -      -      -    ffmpeg
    1          -     -      -      -      -      -      -      -    -
`

func FuzzPmon(f *testing.F) {
	f.Add([]byte(pmonText))
	f.Fuzz(func(t *testing.T, output []byte) {
		devices := []job.Device{{Vendor: vendor, Clients: []job.Client{{PID: 12}, {PID: 13}, {PID: 14}}}}
		addUtilisation(devices, output)
		c := devices[0].Clients
		got := [3]int{c[0].Utilisation, c[1].Utilisation, c[2].Utilisation}
		if string(output) == pmonText && got != [3]int{97, 0, 30} || min(got[0], got[1], got[2]) < 0 {
			t.Errorf("got %v", got)
		}
	})
}

package nvidia

import (
	"context"
	"encoding/xml"
	"fmt"
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// The CSV leaves out the clients that only draw, with Vulkan, EGL or OpenGL.
// The report of `nvidia-smi -q` has them, as text and as XML.

// reported is one process in a report.
type reported struct {
	bus string
	row
}

// parseReport reads the text of `nvidia-smi -q -d PIDS`, or of `-q` alone.
func parseReport(output []byte) (processes []reported) {
	bus, current := "", row{}
	for line := range strings.Lines(string(output)) {
		key, value, _ := strings.Cut(line, ":")
		key = strings.TrimSpace(key)
		switch address, isHeading := strings.CutPrefix(line, "GPU "); {
		case isHeading:
			bus = shortBus(strings.TrimSpace(address))
			current = row{}
		case key == "Process ID":
			current = row{"pid": strings.TrimSpace(value)}
			processes = append(processes, reported{bus, current})
		case key == "Type":
			current["type"] = strings.TrimSpace(value)
		case key == "Used GPU Memory":
			current["used_memory"] = strings.TrimSpace(value)
			current = row{}
		}
	}
	return processes
}

// parseXML reads the output of `nvidia-smi -q -x`.
func parseXML(output []byte) (processes []reported, err error) {
	var log struct {
		GPUs []struct {
			ID        string `xml:"id,attr"`
			Processes []struct {
				PID    string `xml:"pid"`
				Type   string `xml:"type"`
				Memory string `xml:"used_memory"`
			} `xml:"processes>process_info"`
		} `xml:"gpu"`
	}
	if err := xml.Unmarshal(output, &log); err != nil {
		return nil, fmt.Errorf("nvidia-smi -q -x: %w", err)
	}
	for _, gpu := range log.GPUs {
		for _, p := range gpu.Processes {
			cells := row{"pid": p.PID, "type": p.Type, "used_memory": p.Memory}
			processes = append(processes, reported{shortBus(gpu.ID), cells})
		}
	}
	return processes, nil
}

// addGraphics adds the clients that only draw, and marks those that draw too.
func addGraphics(devices []job.Device, processes []reported) {
	for _, p := range processes {
		n := slices.IndexFunc(devices, func(d job.Device) bool { return d.Bus == p.bus })
		pid := p.number("pid")
		if n < 0 || pid == nil || !strings.Contains(p.row["type"], "G") {
			continue
		}
		d := &devices[n]
		if i := slices.IndexFunc(d.Clients, func(c job.Client) bool { return c.PID == int(*pid) }); i >= 0 {
			d.Clients[i].Graphics = true
		} else {
			d.Clients = append(d.Clients, job.Client{PID: int(*pid), Bytes: p.mebibytes("used_memory"), Graphics: true})
		}
	}
}

// Confirm takes the graphics clients of these devices from the XML instead. The text has a process's
// name as it is, so that any user can add lines to it. The XML escapes names, but takes much longer.
func (b *Backend) Confirm(ctx context.Context, devices []job.Device) error {
	onlyDraws := func(c job.Client) bool { return c.Graphics && !c.Compute }
	provesUse := func(c job.Client) bool { return onlyDraws(c) && c.InUse() }
	atStake := false
	for i, d := range devices {
		if d.Vendor == vendor && slices.ContainsFunc(d.Clients, provesUse) {
			atStake = true
			devices[i].Clients = slices.DeleteFunc(d.Clients, onlyDraws)
		}
	}
	if !atStake {
		return nil
	}
	output, err := b.run(ctx, "-q", "-x")
	if err != nil {
		return err
	}
	processes, err := parseXML(output)
	addGraphics(devices, processes)
	return err
}

package nvidia

import (
	"slices"
	"strconv"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// These are the fields that every driver since 2016 has. One unknown field would fail
// the whole query. A process's name is left out, as it may hold newlines.
const (
	gpuFields = "index,uuid,pci.bus_id,memory.used,memory.total,utilization.gpu,name"
	appFields = "gpu_uuid,pid,used_memory"
)

// row maps field names to cells.
type row map[string]string

// parseRows splits CSV into rows of these fields, unless it has a header of its
// own. Warnings and errors share stdout with the rows, and come back as rest.
func parseRows(output []byte, fields string) (rows []row, rest []string) {
	names := strings.Split(fields, ",")
	for line := range strings.Lines(string(output)) {
		line = strings.TrimRight(line, "\r\n")
		cells := strings.Split(line, ",")
		for i := range cells {
			cells[i] = strings.TrimSpace(cells[i])
		}
		switch {
		case strings.TrimSpace(line) == "":
		case len(rows) == 0 && (slices.Contains(cells, "index") || slices.Contains(cells, "pid")):
			for i, cell := range cells {
				cells[i], _, _ = strings.Cut(strings.Replace(cell, "used_gpu_memory", "used_memory", 1), " [")
			}
			names = cells
		case len(cells) < len(names):
			rest = append(rest, line)
		default:
			r := row{}
			for i, name := range names {
				r[name] = cells[i]
			}
			rows = append(rows, r)
		}
	}
	return rows, rest
}

// number reads a cell with or without its unit. nvidia-smi exits 0 even when it prints a
// bracketed cell, such as [N/A] or [GPU is lost]. Such a cell is unknown, never zero.
func (r row) number(field string) *int64 {
	digits, _, _ := strings.Cut(r[field], " ")
	n, err := strconv.ParseUint(digits, 10, 32)
	if err != nil {
		return nil
	}
	return new(int64(n))
}

func (r row) mebibytes(field string) *int64 {
	n := r.number(field)
	if n != nil {
		*n <<= 20
	}
	return n
}

func (r row) text(field string) string {
	if strings.HasPrefix(r[field], "[") {
		return ""
	}
	return r[field]
}

func parseGPUs(output []byte, fields string) (devices []job.Device) {
	rows, _ := parseRows(output, fields)
	for _, r := range rows {
		index := r.number("index")
		if index == nil {
			continue
		}
		d := job.Device{
			Vendor: vendor,
			Index:  int(*index),
			UUID:   r.text("uuid"),
			Name:   r.text("name"),
			Bus:    shortBus(r.text("pci.bus_id")),
			Used:   r.mebibytes("memory.used"),
			Total:  r.mebibytes("memory.total"),
		}
		if busy := r.number("utilization.gpu"); busy != nil {
			d.Utilisation = new(int(*busy))
		}
		switch cell := r["memory.used"]; cell {
		case "[GPU is lost]", "[GPU requires reset]", "[Unknown Error]":
			d.Problem = strings.Trim(cell, "[]")
		}
		devices = append(devices, d)
	}
	return devices
}

// addClients files the rows of a process query under their devices.
func addClients(devices []job.Device, output []byte) {
	rows, rest := parseRows(output, appFields)
	// Text that is neither a row nor a known remark may be an error in place of rows.
	whole := !slices.ContainsFunc(rest, func(line string) bool {
		return !strings.HasPrefix(strings.ToLower(line), "warning") && !strings.HasPrefix(line, "No running")
	})
	unlisted := map[int]bool{}
	for _, r := range rows {
		i := slices.IndexFunc(devices, func(d job.Device) bool { return d.UUID == r["gpu_uuid"] })
		switch pid := r.number("pid"); {
		case i < 0:
			whole = false
		case pid == nil: // the driver cannot list this device's clients, which does not mean that it is idle
			unlisted[i] = true
		default:
			client := job.Client{PID: int(*pid), Bytes: r.mebibytes("used_memory"), Compute: true}
			devices[i].Clients = append(devices[i].Clients, client)
		}
	}
	for i := range devices {
		devices[i].Listed = whole && !unlisted[i] && devices[i].Problem == ""
	}
}

// shortBus gives a PCI address as the kernel writes it, with four digits for
// the domain where nvidia-smi has eight.
func shortBus(bus string) string {
	const length = len("0000:00:00.0")
	return strings.ToLower(bus[max(len(bus)-length, 0):])
}

package nvidia

import (
	"context"
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// Apportion finds out which clients are making these devices work. That takes a second or more,
// so it is done only for a device that is both busy and shared. Many GPUs cannot tell.
func (b *Backend) Apportion(ctx context.Context, devices []job.Device) {
	inQuestion := func(d job.Device) bool {
		return d.Vendor == vendor && d.Utilisation != nil && *d.Utilisation > 0 && len(d.Clients) > 1
	}
	if slices.ContainsFunc(devices, inQuestion) {
		output, _ := b.run(ctx, "pmon", "-c", "1", "-s", "u") // Without figures, no client is known to be quiet.
		addUtilisation(devices, output)
	}
}

// addUtilisation reads the table of `nvidia-smi pmon`. Its columns are the GPU, the PID, the
// type, a percentage or "-" for each of a varying number of engines, and the command.
func addUtilisation(devices []job.Device, output []byte) {
	for line := range strings.Lines(string(output)) {
		cells := strings.Fields(line)
		if len(cells) < 5 {
			continue
		}
		r := row{"gpu": cells[0], "pid": cells[1]}
		index, pid := r.number("gpu"), r.number("pid")
		n := slices.IndexFunc(devices, func(d job.Device) bool {
			return index != nil && d.Vendor == vendor && d.Ordinal == int(*index)
		})
		if n < 0 || pid == nil {
			continue
		}
		for i := range devices[n].Clients {
			if client := &devices[n].Clients[i]; client.PID == int(*pid) {
				client.Utilisation = max(client.Utilisation, busiest(cells[3:len(cells)-1]))
			}
		}
	}
}

func busiest(cells []string) (percent int) {
	for _, cell := range cells {
		percent = max(percent, int(job.OrZero(row{"percent": cell}.number("percent"))))
	}
	return percent
}

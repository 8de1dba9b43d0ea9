// Package recovery gets a GPU back, one rung at a time: stop its leftovers,
// reset it, reload the driver, reboot.
package recovery

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// Occupant is a job that a rung might hit.
type Occupant struct {
	ID      string
	Verdict job.Verdict
	// Sacrificed means that the user has given it up.
	Sacrificed bool
	// Reach is the mildest rung that hits it.
	Reach job.Rung
	// Doomed holds the rungs for which every process of the job that they would hit is dying already.
	Doomed map[job.Rung]bool
}

// State is the machine, as one GPU's recovery sees it.
type State struct {
	Device job.Device
	// Problem is why the GPU is not back, or "".
	Problem string
	// Fault is what the kernel has logged that calls for a reset, though the driver may answer.
	Fault string
	// Advice is what the user should know before any rung is taken.
	Advice    []string
	Installed func(program string) bool
	Occupants []Occupant
	// Modules are the kernel modules that are loaded.
	Modules []string
}

func height(r job.Rung) int { return slices.Index(job.Rungs(), r) }

// plan says whom a rung stops, who blocks it, and what it runs.
func plan(rung job.Rung, s State) (step job.Step, commands [][]string) {
	step = job.Step{Rung: rung, Stops: []string{}, Commands: []string{}, BlockedBy: []string{}}
	for _, o := range s.Occupants {
		switch reached := height(o.Reach) <= height(rung); {
		case !reached:
		case o.Verdict == job.Ended || o.Sacrificed:
			// A job that is dying is waited for at the first rung only. Once is enough.
			if !o.Doomed[rung] || rung == job.RungStop {
				step.Stops = append(step.Stops, o.ID)
			}
		case rung != job.RungStop && !o.Doomed[rung]:
			step.BlockedBy = append(step.BlockedBy, fmt.Sprintf("%s (%s)", o.ID, o.Verdict))
		}
	}
	switch rung {
	case job.RungReset:
		commands = reset(s.Device, s.Installed)
	case job.RungReload:
		commands = reload(s.Device.Vendor, s.Modules)
	case job.RungReboot:
		commands = [][]string{{"systemctl", "reboot"}}
		if !s.Installed("systemctl") {
			commands = [][]string{{"reboot"}}
		}
	case job.RungStop, job.RungSysRq:
	}
	for _, command := range commands {
		step.Commands = append(step.Commands, strings.Join(command, " "))
	}
	return step, commands
}

// reset always names the GPU: without that, these tools reset every one.
func reset(d job.Device, installed func(program string) bool) [][]string {
	switch {
	case d.Vendor == "nvidia" && d.UUID+d.Bus == "":
		// Only its index is known, and that might by now belong to another GPU.
		return nil
	case d.Vendor == "nvidia":
		return [][]string{{cmp.Or(d.Tool, "nvidia-smi"), "-r", "-i", cmp.Or(d.UUID, d.Bus)}}
	case d.Vendor == "amd" && !installed("amd-smi") && installed("rocm-smi"):
		return [][]string{{"rocm-smi", "--gpureset", "-d", strconv.Itoa(d.Ordinal)}}
	case d.Vendor == "amd":
		return [][]string{{"amd-smi", "reset", "--gpureset", "--gpu", d.Bus}}
	}
	return nil
}

// reload unloads the modules that depend on others first, and loads them last.
func reload(vendor string, loaded []string) (commands [][]string) {
	modules := map[string][]string{
		"nvidia": {"nvidia_drm", "nvidia_modeset", "nvidia_uvm", "nvidia_peermem", "nvidia_fs", "gdrdrv", "nvidia"},
		"amd":    {"amdgpu"},
	}[vendor]
	modules = slices.DeleteFunc(modules, func(module string) bool {
		return !slices.Contains(loaded, module) && module != "nvidia" && module != "amdgpu"
	})
	for _, module := range modules {
		commands = append(commands, []string{"modprobe", "-r", module})
	}
	for _, module := range slices.Backward(modules) {
		commands = append(commands, []string{"modprobe", module})
	}
	return commands
}

// daemons are the systemd units that keep a rung from working, in the order in
// which to stop them. A reset on NVSwitch needs Fabric Manager, so that stays.
func daemons(vendor string, rung job.Rung) []string {
	switch {
	case vendor == "amd":
		return []string{"amd-metrics-exporter", "rdc"}
	case rung == job.RungReset:
		return []string{"dcgm-exporter", "nvidia-dcgm", "nvsm", "gpud", "nvidia-persistenced"}
	}
	return []string{
		"dcgm-exporter", "nvidia-dcgm", "nvsm", "gpud",
		"nvidia-imex", "nvidia-powerd", "nvidia-fabricmanager", "nvidia-persistenced",
	}
}

// pciAdvice says how to remove the device from the PCI bus. quench never does that
// itself, because the removal waits for ever if anything still holds the device.
func pciAdvice(d job.Device) []string {
	if d.Bus == "" {
		return nil
	}
	advice := fmt.Sprintf(job.LastResort+" may get it back without a reboot, "+
		"but hangs for good if anything holds it, so quench does not: "+
		"echo 1 > /sys/bus/pci/devices/%s/remove; echo 1 > /sys/bus/pci/rescan", d.Bus)
	return []string{advice}
}

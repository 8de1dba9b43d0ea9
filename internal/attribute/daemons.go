package attribute

import (
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// SharedDaemon reports whether p is a service that others may have come to
// depend on, even though a job started it. Extra adds program names.
func SharedDaemon(p *job.Process, extra []string) bool {
	switch program := p.Program(); program {
	case "tmux: server", "sshd", "sshd-session", "ssh-agent", "gpg-agent", "dirmngr", "keyboxd",
		"dbus-daemon", "dbus-broker", "dbus-broker-launch", "sccache", "distccd":
		return true
	case "tmux", "screen", "SCREEN":
		// The client has the same name, but only the server leads a session
		// without a terminal on its input.
		return p.SID == p.PID && p.Stdin == "/dev/null" || len(p.Args) > 0 && p.Args[0] == "SCREEN"
	case "ssh":
		return sshMaster(p.Args)
	default:
		return GPUDaemon(p) || pauses(p) || slices.Contains(extra, program) || slices.ContainsFunc(extra, p.Runs)
	}
}

// sshValueFlags are the options of ssh that take a value.
const sshValueFlags = "BbcDEeFIiJLlmOoPpQRSWw"

// sshMaster reports whether an ssh was started to serve other clients. Its
// options end where the remote command begins, which is the second plain word.
func sshMaster(args []string) bool {
	if strings.HasPrefix(strings.Join(args, " "), "ssh: ") { // A master in the background retitles itself.
		return strings.HasSuffix(args[len(args)-1], "[mux]")
	}
	for i, words := 1, 0; i < len(args) && words < 2 && args[i] != "--"; i++ {
		flags, isOption := strings.CutPrefix(args[i], "-")
		if !isOption {
			words++
			continue
		}
		value := ""
		if at := strings.IndexAny(flags, sshValueFlags); at >= 0 {
			value = flags[at+1:]
			flags = flags[:at+1]
			if value == "" && i+1 < len(args) {
				i++
				value = args[i]
			}
		}
		setting := strings.Fields(strings.ToLower(strings.Replace(value, "=", " ", 1)))
		configured := strings.HasSuffix(flags, "o") && slices.Equal(setting, []string{"controlmaster", "yes"})
		if configured || strings.Contains(flags, "M") {
			return true
		}
	}
	return false
}

// GPUDaemon reports whether p is a part of the system that holds GPUs open by
// design. Such a process is never a leftover.
func GPUDaemon(p *job.Process) bool {
	switch program := p.Program(); program {
	case "nvidia-persistenced", "nvidia-persiste", "nv-fabricmanager", "nv-hostengine", "dcgm-exporter",
		"nvidia-imex", "nvidia-powerd", "nvidia-gridd", "nvidia-vgpu-mgr", "nvidia-vgpud", "nvidia-device-plugin",
		"gpud", "rdcd", "xpumd", "neuron-monitor", "slurmd",
		"Xorg", "Xwayland", "gnome-shell", "kwin_wayland", "kwin_x11", "plasmashell",
		"mutter", "sway", "Hyprland", "weston":
		return true
	default:
		nvsm := program == "nvsm" || strings.HasPrefix(program, "nvsm_") || strings.HasPrefix(program, "nvsm-")
		return nvsm || ServesGPU(p)
	}
}

// Monitor reports whether p is a vendor's tool, which opens every GPU only to ask about it.
func Monitor(p *job.Process) bool {
	tools := []string{"nvidia-smi", "nvidia-debugdump", "amd-smi", "rocm-smi", "xpu-smi", "hl-smi"}
	return slices.Contains(tools, p.Program()) || slices.ContainsFunc(tools, p.Runs)
}

// ServesGPU reports whether p is a part of MPS, through which other processes share a GPU.
func ServesGPU(p *job.Process) bool {
	programs := []string{job.MPS + "-control", job.MPS + "-server", job.MPS}
	return slices.Contains(programs, p.Program())
}

// OpensGPUsIdly reports whether p is known to open GPUs without working on them. A monitor only watches.
// An MPS server keeps one open for all of its clients, and has next to no memory of its own.
func OpensGPUsIdly(p *job.Process) bool {
	dashboards := []string{"nvtop", "nvitop", "gpustat", "btop", "gpu_stats"} // The last is wandb's.
	isDashboard := slices.Contains(dashboards, p.Program()) || slices.ContainsFunc(dashboards, p.Runs)
	return isDashboard || Monitor(p) || ServesGPU(p)
}

// MayUseGPU reports whether p has a GPU open, and may be working on it.
func MayUseGPU(p *job.Process) bool { return len(p.Holds) > 0 && !OpensGPUsIdly(p) }

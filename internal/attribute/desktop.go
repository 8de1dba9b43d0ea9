package attribute

import (
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// These are the most that a desktop's program may have on GPUs, and a well-known one such as a browser.
const appLimit, knownAppLimit = 1 << 30, 4 << 30

// displayServer reports whether p puts a picture on a screen.
func displayServer(p *job.Process) bool {
	return desktopShell(p) || p.Program() == "Xorg" || p.Program() == "X"
}

// desktopShell reports whether p is a sign that its user sits at this machine.
// A bare X server is not, since simulators are given one to draw in.
func desktopShell(p *job.Process) bool {
	return slices.Contains([]string{
		"Xwayland", "gnome-shell", "kwin_wayland", "kwin_x11", "plasmashell", "mutter", "sway", "Hyprland", "weston",
		"cosmic-comp", "cinnamon", "xfwm4", "marco", "picom", "gala", "budgie-wm", "niri", "labwc", "wayfire",
	}, p.Program())
}

// desktopPart reports whether p is named as the programs that come with a desktop are.
func desktopPart(p *job.Process) bool {
	prefixes := []string{
		"gnome-", "gsd-", "mutter-", "plasma-", "kwin", "ksmserver", "kded", "kscreenlocker", "kaccess", "krunner",
		"xdg-desktop-portal", "cosmic-", "xfce4-", "cinnamon-", "sddm-", "gdm-", "lightdm", "snapd-desktop",
	}
	begins := func(prefix string) bool { return strings.HasPrefix(p.Program(), prefix) }
	return slices.ContainsFunc(prefixes, begins)
}

// desktopApp reports whether p is a program that people keep open all day. Jobs run some of these too.
func desktopApp(p *job.Process) bool {
	return slices.Contains([]string{
		"firefox", "firefox-bin", "firefox-esr", "chrome", "chromium", "chromium-browser", "brave", "msedge",
		"thunderbird", "code", "cursor", "zed", "slack", "zoom", "Discord", "steam", "steamwebhelper", "nautilus",
		"kitty", "alacritty", "wezterm-gui", "ghostty", "ptyxis", "kgx", "konsole", "foot", "warp", "obs",
	}, p.Program())
}

// drawing is what one process has on all devices.
type drawing struct {
	draws bool
	bytes int64
}

// markDesktop marks the holders that are a desktop's own programs. Whether one computes too
// tells nothing, since the driver says that of whatever draws with Vulkan.
func markDesktop(devices []job.Occupancy, snapshot *job.Snapshot) {
	anyScreen, all := false, map[job.ID]drawing{}
	var holders []*job.Holder
	for _, o := range devices {
		for i, h := range o.Holders {
			anyScreen = anyScreen || displayServer(h.Process)
			holders = append(holders, &o.Holders[i])
		}
		for _, c := range o.Clients {
			all[c.Holder] = drawing{all[c.Holder].draws || c.Graphics, all[c.Holder].bytes + job.OrZero(c.Bytes)}
		}
	}
	atDesk := map[int]bool{}
	for _, h := range holders {
		d := all[h.ID]
		small := d.bytes < appLimit
		// All that its user has typed in a terminal descends from that.
		terminal := d.draws && small && slices.ContainsFunc(snapshot.Children(h.Process), interactive)
		known := anyScreen && (desktopApp(h.Process) || desktopPart(h.Process))
		h.Desktop = displayServer(h.Process) || terminal || known && (small || d.draws && d.bytes < knownAppLimit)
		atDesk[h.UID] = atDesk[h.UID] || desktopShell(h.Process) || terminal
	}
	for _, h := range holders {
		d := all[h.ID]
		byKind := atDesk[h.UID] && d.draws && d.bytes < appLimit && h.Script() == ""
		h.Desktop = (h.Desktop || byKind) && !h.System
	}
}

package attribute

import (
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// appLimit is the most that a program of no known name may draw with, and still pass for a desktop's.
const appLimit = 1 << 30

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

// desktopPart reports whether p comes with a desktop, which is then known by its name alone.
func desktopPart(p *job.Process) bool {
	prefixes := []string{
		"gnome-", "gsd-", "mutter-", "plasma-", "kwin", "ksmserver", "kded", "kscreenlocker", "kaccess", "krunner",
		"xdg-desktop-portal", "cosmic-", "xfce4-", "cinnamon-", "sddm-", "gdm-", "lightdm", "snapd-desktop",
	}
	begins := func(prefix string) bool { return strings.HasPrefix(p.Program(), prefix) }
	return displayServer(p) || slices.ContainsFunc(prefixes, begins)
}

// desktopApp reports whether p is a program that people keep open all day. Jobs run some of these too.
func desktopApp(p *job.Process) bool {
	return slices.Contains([]string{
		"firefox", "firefox-bin", "firefox-esr", "chrome", "chromium", "chromium-browser", "brave", "msedge",
		"thunderbird", "code", "cursor", "zed", "slack", "zoom", "Discord", "steam", "steamwebhelper", "nautilus",
	}, p.Program())
}

// drawing is what one process has on all devices.
type drawing struct {
	draws, computes bool
	bytes           int64
}

// markDesktop marks the holders that are a desktop's own programs.
func markDesktop(devices []job.Occupancy) {
	anyScreen, atDesk, all := false, map[int]bool{}, map[job.ID]drawing{}
	for _, o := range devices {
		for _, h := range o.Holders {
			anyScreen = anyScreen || displayServer(h.Process)
			atDesk[h.UID] = atDesk[h.UID] || desktopShell(h.Process)
		}
		for _, c := range o.Clients {
			d := all[c.Holder]
			all[c.Holder] = drawing{d.draws || c.Graphics, d.computes || c.Compute, d.bytes + job.OrZero(c.Bytes)}
		}
	}
	for _, o := range devices {
		for i, h := range o.Holders {
			d := all[h.ID]
			small := d.bytes < appLimit
			byName := desktopPart(h.Process) || anyScreen && desktopApp(h.Process)
			byKind := atDesk[h.UID] && d.draws && !d.computes && small && h.Script() == ""
			o.Holders[i].Desktop = !h.System && (byName && (d.draws || small) || byKind)
		}
	}
}

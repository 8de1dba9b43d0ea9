// Package drm reads what the kernel's graphics drivers have in common: cards in
// sysfs, and the accounting in each descriptor's fdinfo.
package drm

import (
	"context"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/bounded"
	"github.com/quench-run/quench/internal/job"
)

// Owns reports whether path is a DRM node.
func Owns(path string) bool {
	return strings.HasPrefix(path, "/dev/dri/card") || strings.HasPrefix(path, "/dev/dri/renderD")
}

// Card is one DRM device.
type Card struct {
	// Class is its folder in sysfs, Dir that of its PCI device, and Bus the address of that.
	Class, Dir, Bus string
	Nodes           []string
}

// Cards lists, in bus order, the devices that one of these drivers runs.
func Cards(root string, drivers ...string) (cards []Card) {
	class := filepath.Join(root, "sys/class/drm")
	entries, _ := os.ReadDir(class) // absent without DRM
	for _, entry := range entries {
		node := "/dev/dri/" + entry.Name()
		if !Owns(node) || strings.Contains(entry.Name(), "-") { // card0-DP-1 is a connector
			continue
		}
		dir := filepath.Join(class, entry.Name(), "device")
		uevent := Text(dir, "uevent")
		if !slices.Contains(drivers, Value(uevent, "DRIVER=")) {
			continue
		}
		bus := Value(uevent, "PCI_SLOT_NAME=")
		if i := slices.IndexFunc(cards, func(c Card) bool { return c.Bus == bus }); i >= 0 {
			cards[i].Nodes = append(cards[i].Nodes, node)
		} else {
			cards = append(cards, Card{Class: filepath.Dir(dir), Dir: dir, Bus: bus, Nodes: []string{node}})
		}
	}
	slices.SortFunc(cards, func(a, b Card) int { return strings.Compare(a.Bus, b.Bus) })
	return cards
}

// Nodes returns the nodes of all these cards.
func Nodes(cards []Card) (nodes []string) {
	for _, card := range cards {
		nodes = append(nodes, card.Nodes...)
	}
	return nodes
}

// Describe describes cards within a deadline, since sysfs calls into the driver and so can hang.
// If that fails, it gives each one's outline, with its Problem.
func Describe(
	ctx context.Context, gate *bounded.Gate, driver string, outlines []job.Device, describe func() []job.Device,
) ([]job.Device, error) {
	if len(outlines) == 0 {
		return nil, nil
	}
	limit := time.Minute
	if deadline, ok := ctx.Deadline(); ok {
		limit = min(limit, time.Until(deadline))
	}
	devices, err := bounded.Call(gate, limit, func() ([]job.Device, error) { return describe(), nil })
	if err == nil {
		return devices, nil
	}
	devices = slices.Clone(outlines)
	for i := range devices {
		devices[i].Problem = driver + " is " + err.Error()
	}
	return devices, fmt.Errorf("%s: %w", driver, err)
}

// Text reads a sysfs file, or returns "".
func Text(dir, name string) string {
	data, _ := os.ReadFile(filepath.Join(dir, name))
	return strings.TrimSpace(string(data))
}

// Number reads a sysfs file that holds a count, or returns nil.
func Number(dir, name string) *int64 {
	n, err := strconv.ParseInt(Text(dir, name), 10, 64)
	if err != nil || n < 0 {
		return nil
	}
	return &n
}

// Value returns the rest of the first line of text that starts with key.
func Value(text, key string) string {
	_, rest, _ := strings.Cut("\n"+text, "\n"+key)
	line, _, _ := strings.Cut(rest, "\n")
	return strings.TrimSpace(line)
}

// ParseInfo returns the client that an fdinfo describes, and its memory on the
// device. System memory does not count. client is "" without accounting.
func ParseInfo(fdinfo []byte) (client string, bytes int64) {
	text := string(fdinfo)
	id := Value(text, "drm-client-id:")
	if id == "" {
		return "", 0
	}
	// Drivers give up to three figures for a region. The first of these that
	// is present is the best measure of how much device memory the client takes up.
	for _, figure := range []string{"drm-resident-", "drm-memory-", "drm-total-"} {
		found := false
		for line := range strings.Lines(text) {
			key, value, _ := strings.Cut(line, ":")
			region, ok := strings.CutPrefix(key, figure)
			if kind := strings.TrimRight(region, "0123456789"); ok && (kind == "vram" || kind == "local") {
				found = true
				bytes = min(bytes+parseSize(value), math.MaxInt64/2)
			}
		}
		if found {
			break
		}
	}
	return Value(text, "drm-pdev:") + "#" + id, bytes
}

func parseSize(text string) int64 {
	number, unit, _ := strings.Cut(strings.TrimSpace(text), " ")
	shift := map[string]int{"KiB": 10, "MiB": 20}[unit]
	n, err := strconv.ParseUint(number, 10, 62-shift)
	if err != nil {
		return 0
	}
	return int64(n) << shift
}

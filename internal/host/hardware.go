package host

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/quench-run/quench/internal/job"
)

// readHardware leaves out what it cannot read, as a container has no card of its own.
func readHardware() (h job.Hardware) {
	h.ID = hashOf("/etc/machine-id")
	devices, _ := filepath.Glob("/sys/class/net/*/device") // The pattern is well formed.
	for _, device := range devices {
		if card := hashOf(filepath.Join(filepath.Dir(device), "address")); card != "" {
			h.Cards = append(h.Cards, card)
		}
	}
	slices.Sort(h.Cards)
	return h
}

// hashOf keeps the value itself out of a shared home, as systemd asks for the machine's id.
func hashOf(path string) string {
	text, _ := os.ReadFile(path)
	text = bytes.TrimSpace(text)
	if len(text) == 0 {
		return ""
	}
	return fmt.Sprintf("%.8x", sha256.Sum256(append([]byte("quench "), text...)))
}

// Key is what this machine is looked up by when its name has changed. Without a card, it lasts for one boot.
func (h *Host) Key() string {
	if cards := h.Hardware().Cards; len(cards) > 0 {
		return cards[0]
	}
	return fmt.Sprintf("%s-%d", h.Place.Boot, h.Place.PIDNamespace)
}

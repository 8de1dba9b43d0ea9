package job

import "slices"

// Hardware tells a machine from others across restarts. A host name does not: it can
// change, and two machines can have the same. Each value is a hash.
type Hardware struct {
	// ID is of /etc/machine-id. Copies of one disk image may share that.
	ID string `json:"id,omitempty"`
	// Cards are of the addresses of the physical network cards, in order.
	Cards []string `json:"cards,omitempty"`
}

// Differs reports whether two machines are known not to be one.
func (h Hardware) Differs(other Hardware) bool {
	otherID := h.ID != "" && other.ID != "" && h.ID != other.ID
	return otherID || len(h.Cards) > 0 && len(other.Cards) > 0 && !h.sharesCard(other)
}

// Is reports whether they are known to be one.
func (h Hardware) Is(other Hardware) bool { return !h.Differs(other) && h.sharesCard(other) }

func (h Hardware) sharesCard(other Hardware) bool {
	return slices.ContainsFunc(h.Cards, func(card string) bool { return slices.Contains(other.Cards, card) })
}

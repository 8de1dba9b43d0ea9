package job

// Hold is a process's grip on an accelerator's device node.
type Hold struct {
	Node string `json:"node"`
	// Mapped means that the node is mapped but no longer open.
	Mapped bool `json:"mapped,omitempty"`
	// Info is the descriptor's fdinfo, for the drivers that account there.
	Info string `json:"-"`
}

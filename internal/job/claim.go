package job

// Share is what a driver listed for one process.
type Share struct {
	Device string `json:"device"`
	PID    int    `json:"pid"`
	Bytes  *int64 `json:"bytes"`
}

// Baseline is a device that a job had open, as it stood while the job lived.
type Baseline struct {
	Device string `json:"device"`
	Used   *int64 `json:"used_bytes,omitempty"`
	// Unexplained is what was in use beyond the figures of the job and its Neighbours, idle level included.
	Unexplained *int64 `json:"unexplained_bytes"`
	// Owed is the part of that which was the job's, and which the driver had stopped listing.
	Owed int64 `json:"owed_bytes,omitempty"`
	// Doubted is the part that came, unlisted, while the job used the device. It may be another container's.
	Doubted int64 `json:"doubted_bytes,omitempty"`
	// Ghosts are the clients that were no process here, and Neighbours the other jobs' that were.
	Ghosts     []Share `json:"ghosts,omitempty"`
	Neighbours []Share `json:"neighbours,omitempty"`
}

// GPUClaim is what a job is known to have held. A stop verifies its release.
type GPUClaim struct {
	Holders []ID     `json:"holders"`
	Nodes   []string `json:"nodes,omitempty"`
	// Described is the memory of each client that is accounted by descriptor.
	Described map[string]int64 `json:"described,omitempty"`
	Shares    []Share          `json:"shares,omitempty"`
	Baselines []Baseline       `json:"baselines,omitempty"`
	// Blind means that a member hid its descriptors, so may have had any device open.
	Blind bool `json:"blind,omitempty"`
	// Loose means that a holder was neither listed nor related to one that was, and
	// so may have kept the memory of a dead parent.
	Loose bool `json:"loose,omitempty"`
	// Contained means that all of its holders are in containers.
	Contained bool `json:"contained,omitempty"`
	// Late means that the baselines are from after the job had gone.
	Late bool `json:"late,omitempty"`
}

// Fall is what a stop did to the memory of one device. Used, Before and Total are nil where they are unknown.
type Fall struct {
	Host   string `json:"host,omitempty"`
	Index  int    `json:"index"`
	Device string `json:"device"`
	Freed  int64  `json:"freed_bytes"`
	Before *int64 `json:"memory_before_bytes"`
	Used   *int64 `json:"memory_used_bytes"`
	Total  *int64 `json:"memory_total_bytes"`
}

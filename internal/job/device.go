package job

import (
	"slices"
	"strconv"
	"time"
)

// Hold is a process's grip on an accelerator's device node.
type Hold struct {
	Node string
	// Mapped means that the node is mapped but no longer open.
	Mapped bool
	// Client and Bytes are set by the drivers that account for each
	// descriptor. Forks share a client, so each counts once.
	Client string
	Bytes  int64
}

// Accounting is how a driver tells who uses a device.
type Accounting int

// The kinds of accounting.
const (
	// ByDriver lists clients by PID, and may free memory after they have gone.
	ByDriver Accounting = iota
	// ByDescriptor counts memory for each descriptor, and frees it with the last.
	ByDescriptor
	// ByNode gives the whole device to whoever has its node open.
	ByNode
)

// Client is a process as a driver lists it.
type Client struct {
	// PID is only a hint: it may be dead, a thread's, or of another namespace.
	PID   int
	Bytes *int64
	// Holder is the process here that bears the hint out, if there is one.
	Holder ID
}

// Device is one accelerator. A nil figure is unknown.
type Device struct {
	Vendor, Name, UUID, Bus string
	// Ordinal counts the vendor's devices, and Index all of the machine's.
	Index, Ordinal int
	Used, Total    *int64
	Utilisation    *int
	// Problem is why the driver could not describe it.
	Problem string

	// Nodes name this device alone. Common nodes serve all of its vendor's.
	Nodes, Common []string
	Accounting    Accounting
	Clients       []Client
	// Listed means that Clients is the driver's whole answer.
	Listed bool
}

// Key identifies the device from one reading to the next.
func (d *Device) Key() string {
	if d.UUID != "" {
		return d.UUID
	}
	return d.Vendor + strconv.Itoa(d.Index)
}

// Reaches reports whether a process could use the device through node.
func (d *Device) Reaches(node string) bool {
	return slices.Contains(d.Nodes, node) || slices.Contains(d.Common, node)
}

// Unexplained is the memory in use beyond that of clients which are visible
// here. It is nil if the device gives no total.
func (d *Device) Unexplained() *int64 {
	if d.Used == nil {
		return nil
	}
	rest := *d.Used
	for _, c := range d.Clients {
		if c.Holder.PID != 0 && c.Bytes != nil {
			rest -= *c.Bytes
		}
	}
	return new(max(rest, 0))
}

// Noise is how much unexplained memory means nothing: an idle device shows
// some, and each client costs a little more than its own figure.
func (d *Device) Noise() int64 { return 64<<20 + int64(len(d.Clients))*16<<20 }

// Ghosts are the clients that no visible process bears out.
func (d *Device) Ghosts() []Client {
	return slices.DeleteFunc(slices.Clone(d.Clients), func(c Client) bool { return c.Holder.PID != 0 })
}

// Reading is what the drivers said at one time.
type Reading struct {
	Devices []Device
	// Errors are the drivers that failed. Their devices have a Problem.
	Errors []error
}

// Holder is a process on a device.
type Holder struct {
	*Process
	User    string
	Started time.Time
	Bytes   *int64
	// Proven means that it uses this device, and has not merely opened it.
	Proven bool
	// How is the evidence, in words.
	How string
	// System marks a daemon that is there by design.
	System bool
	// Job is what it belongs to, if it is no daemon.
	Job *Job
}

// Occupancy is a device, and who is on it.
type Occupancy struct {
	Device
	Holders []Holder
	// Stray is memory that no visible process explains, and Likely the reason.
	Stray  *int64
	Likely string
}

// Share is what a driver listed for one of a job's processes.
type Share struct {
	Device string `json:"device"`
	PID    int    `json:"pid"`
	Bytes  *int64 `json:"bytes"`
}

// Baseline is a device that a job had open, as it stood while the job lived.
type Baseline struct {
	Device      string `json:"device"`
	Unexplained *int64 `json:"unexplained_bytes"`
	// Ghosts are the clients that were no visible process.
	Ghosts []Share `json:"ghosts,omitempty"`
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
	// Late means that the baselines are from after the job had gone.
	Late bool `json:"late,omitempty"`
}

// Use is a job's part of one device.
type Use struct {
	Index  int    `json:"index"`
	Bytes  *int64 `json:"memory_bytes"`
	Proven bool   `json:"proven"`
}

package job

import (
	"errors"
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

// Trace is more than a program gets on a GPU that it has only looked at. ROCm
// and Vulkan look at every GPU of a machine, and an X server keeps 4 MiB on each.
const Trace = 16 << 20

// Client is a process as a driver lists it.
type Client struct {
	// PID is only a hint: it may be dead, a thread's, or of another namespace.
	PID   int
	Bytes *int64
	// Graphics means that it draws, and Compute that it has a CUDA or ROCm context.
	Graphics, Compute bool
	// Utilisation is its share of the device's work, in percent, if that was asked for and the driver can tell.
	Utilisation int
	// Descriptor is as Client in Hold, if the figure is a descriptor's.
	Descriptor string

	// Holder is the process here that bears the hint out, if there is one, and Name is its name.
	Holder ID
	Name   string
	// Hidden means that the PID is alive here, but that /proc hides it from this user.
	Hidden bool
}

// Ghost reports whether no process here bears the client out.
func (c Client) Ghost() bool { return c.Holder.PID == 0 && !c.Hidden }

// InUse reports whether the client has done more than look at the device.
func (c Client) InUse() bool { return c.Compute || c.Bytes == nil || *c.Bytes >= Trace }

// ErrCannotAsk means that a driver was never reached, as when its tool is missing.
// That says nothing of the state of its devices.
var ErrCannotAsk = errors.New("the driver was not asked")

// Device is one accelerator. A nil figure is unknown.
type Device struct {
	Vendor, Name, UUID, Bus string
	// Ordinal counts the vendor's devices, and Index all of the machine's.
	Index, Ordinal int
	Used, Total    *int64
	Utilisation    *int
	// IdleLevel is the most that such a device uses beyond its clients' memory when nothing is wrong.
	IdleLevel int64
	// Problem is why the driver could not describe it. With Unasked, that is an ErrCannotAsk.
	Problem string
	// Driverless means that it is only a node, with no driver behind it in the kernel.
	Driverless bool
	Unasked    bool

	// Nodes name this device alone. Common nodes serve all of its vendor's.
	Nodes, Common []string
	Accounting    Accounting
	// Descriptors means that its descriptors may account for clients which the driver does not list.
	Descriptors bool
	Clients     []Client
	// Listed means that Clients is the driver's whole answer.
	Listed bool

	// Hive, if set, is shared by the devices that can only be reset together.
	Hive string
	// Tiles is how many parts it has that a program may take for devices, or 0.
	Tiles int
	// Tool is the path of its vendor's program, if that is not on PATH.
	Tool string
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

// Ghosts are the clients that no process here bears out.
func (d *Device) Ghosts() []Client {
	return slices.DeleteFunc(slices.Clone(d.Clients), func(c Client) bool { return !c.Ghost() })
}

// Lists reports whether the driver names this PID on the device.
func (d *Device) Lists(pid int) bool {
	return slices.ContainsFunc(d.Clients, func(c Client) bool { return c.PID == pid })
}

// Reading is what the drivers said at one time.
type Reading struct {
	Devices []Device
	// Errors are the drivers that failed. Their devices have a Problem.
	Errors []error
	// OurPIDs means that the drivers are known to name processes as this PID namespace does.
	OurPIDs bool
}

// Holder is a process on a device.
type Holder struct {
	*Process
	User    string
	Started time.Time
	Bytes   *int64
	// Listed means that the driver says that it uses this device, and has not merely
	// opened it. Proven means that its own open files show that too.
	Listed, Proven bool
	// How is the evidence, in words.
	How string
	// System marks a daemon that is there by design, and Desktop one of a desktop's own programs.
	System, Desktop bool
	// Job is what it belongs to, if it is no daemon.
	Job *Job
}

// Works reports whether the holder may be somebody's job.
func (h Holder) Works() bool { return !h.System && !h.Desktop }

// Occupancy is a device, and who is on it.
type Occupancy struct {
	Device
	Balance
	Holders []Holder
	// Likely is the likely reason for memory that is unexplained, if there is any.
	Likely string
	// ReservedBy names the runs that have reserved it. Only a listing of devices sets it.
	ReservedBy []string
}

// Candidate is a device that a run could be given.
type Candidate struct {
	Key   string
	Index int
	// Busy says why it is not known to be clean, or is "".
	Busy string
	// Variable is the one by which a job is shown only some devices, and Entry how that names this one.
	Variable, Entry string
}

// Use is a job's part of one device.
type Use struct {
	Index  int    `json:"index"`
	Bytes  *int64 `json:"memory_bytes"`
	Proven bool   `json:"proven"`
}

// MPS begins the name of each program of NVIDIA's Multi-Process Service.
const MPS = "nvidia-cuda-mps"

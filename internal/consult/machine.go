package consult

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/quench-run/quench/internal/fleet"
	"github.com/quench-run/quench/internal/host"
	"github.com/quench-run/quench/internal/job"
)

// readingLife is how long one reading of the drivers answers for all processes.
const readingLife = time.Second

// Machine implements job.Machine. It remembers its latest failed read, so that
// whatever an authority has concluded meanwhile can be thrown away.
type Machine struct {
	host      *host.Host
	launchers []job.Launcher
	failed    atomic.Pointer[error]
	reading   atomic.Pointer[timedReading]
	// nodeDaemons are those of all owners, so that one scan serves them all.
	nodeDaemons []string
	daemons     atomic.Pointer[timedSnapshot]
}

type timedSnapshot struct {
	*job.Snapshot
	at time.Time
}

type timedReading struct {
	job.Reading
	at time.Time
}

// NewMachine returns the machine that authorities are given.
func NewMachine(h *host.Host, launchers []job.Launcher) *Machine {
	return &Machine{host: h, launchers: launchers}
}

func (m *Machine) failure() *error { return m.failed.Load() }

// failedSince returns a read that has failed since failure returned before.
func (m *Machine) failedSince(before *error) error {
	if latest := m.failed.Load(); latest != before {
		return *latest
	}
	return nil
}

// Read implements job.Machine.
func (m *Machine) Read(pid int) *job.Process {
	p, err := m.host.Read(pid)
	if err != nil {
		m.failed.Store(&err)
	}
	return p
}

// scanDaemons returns a recent snapshot that has the schedulers' daemons.
func (m *Machine) scanDaemons(ctx context.Context) (*job.Snapshot, error) {
	if last := m.daemons.Load(); last != nil && time.Since(last.at) < readingLife {
		return last.Snapshot, nil
	}
	snapshot, err := m.host.Processes.Scan(ctx, job.Interest{Text: m.nodeDaemons})
	if err == nil {
		m.daemons.Store(&timedSnapshot{snapshot, time.Now()})
	}
	return snapshot, err
}

// Hidden implements job.Machine.
func (m *Machine) Hidden(pid int) bool { return m.host.Processes.Hidden(pid) }

// As implements job.Machine.
func (m *Machine) As(p *job.Process, read func() error) error { return m.host.As(p.UID, read) }

// Started implements job.Machine.
func (m *Machine) Started(id job.ID) time.Time { return m.host.Processes.Started(id) }

// Launchers implements job.Machine.
func (m *Machine) Launchers() []job.Launcher { return m.launchers }

// Lists implements job.Machine.
func (*Machine) Lists(nodes, node string) bool {
	names, _ := fleet.Expand(nodes) // What cannot be read names no node.
	return slices.Contains(names, node)
}

// UsesGPU implements job.Machine. It wants proof: an idle worker may well have the devices open.
func (m *Machine) UsesGPU(p *job.Process) bool {
	holds := m.host.Holds(p)
	if len(holds) == 0 {
		return false
	}
	reading := m.reading.Load()
	if reading == nil || time.Since(reading.at) > readingLife {
		ctx, cancel := context.WithTimeout(context.Background(), m.host.DriverTimeout)
		defer cancel()
		reading = &timedReading{Reading: m.host.ReadDevices(ctx, true)}
		reading.at = time.Now()
		m.reading.Store(reading)
	}
	return slices.ContainsFunc(reading.Devices, func(d job.Device) bool {
		listed := func(c job.Client) bool { return c.Holder == p.ID && c.InUse() }
		uses := func(h job.Hold) bool {
			return d.Reaches(h.Node) && (h.Bytes >= job.Trace || d.Accounting == job.ByNode)
		}
		return slices.ContainsFunc(d.Clients, listed) || slices.ContainsFunc(holds, uses)
	})
}

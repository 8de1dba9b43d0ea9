package engine

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/observe/proc"
)

// machine implements job.Machine.
type machine struct {
	*proc.Table
	e *Engine

	mu      sync.Mutex
	reading job.Reading
	readAt  time.Time
}

// holds reads which accelerators a process has open.
func (e *Engine) holds(p *job.Process) []job.Hold {
	if !e.gpus.Present() {
		return nil
	}
	if now := e.table.ReadAll([]int{p.PID}, job.Interest{Holds: true})[p.PID]; now != nil && now.ID == p.ID {
		return now.Holds
	}
	return nil
}

// UsesGPU wants proof: an idle worker may well have the devices open.
func (m *machine) UsesGPU(p *job.Process) bool {
	holds := m.e.holds(p)
	if len(holds) == 0 {
		return false
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if time.Since(m.readAt) > time.Second {
		ctx, cancel := context.WithTimeout(context.Background(), m.e.DriverTimeout)
		defer cancel()
		m.reading, m.readAt = m.e.readDevices(ctx, nil), time.Now()
	}
	return slices.ContainsFunc(m.reading.Devices, func(d job.Device) bool {
		return slices.ContainsFunc(d.Clients, func(c job.Client) bool { return c.Holder == p.ID }) ||
			slices.ContainsFunc(holds, func(h job.Hold) bool { return d.Reaches(h.Node) && (h.Bytes > 0 || d.Accounting == job.ByNode) })
	})
}

package host

import (
	"context"
	"errors"
	"os"
	"slices"
	"sync"
	"syscall"

	"github.com/quench-run/quench/internal/cgroup"
	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/control"
	"github.com/quench-run/quench/internal/engines"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/observe/account"
	"github.com/quench-run/quench/internal/observe/gpu"
	"github.com/quench-run/quench/internal/observe/gpu/nvidia"
	"github.com/quench-run/quench/internal/observe/klog"
	"github.com/quench-run/quench/internal/observe/proc"
	"github.com/quench-run/quench/internal/records"
)

// Open returns the machine that this process runs on.
func Open(settings Settings, runner *child.Runner) (*Host, error) {
	gpus := gpu.New("/", runner)
	table, err := proc.Open("/proc", gpus)
	if err != nil {
		return nil, err
	}
	place, err := table.Place()
	if err != nil {
		return nil, err
	}
	self, liveness := table.Identify(os.Getpid())
	if liveness != job.Alive {
		return nil, errors.New("quench cannot read its own process; the machine may be out of memory or descriptors")
	}
	k := kernel{probe: table.Probe, runner: runner}
	h := &Host{
		Settings: settings, Place: place, Self: self, Began: table.Now(), UID: os.Geteuid(), Getenv: os.Getenv,
		Signals: k, Exits: k, Devices: devices{gpus, table},
		Accounts: account.New(runner), Locks: sockets{}, Keepers: sockets{}, Hooks: shell{runner},
		Cgroups: cgroups{}, Log: kernelLog{runner}, Disk: records.Files{Probe: runner.Reachable},
		Hardware: sync.OnceValue(readHardware),
	}
	h.Engines = engines.New(runner, forEngines{h})
	h.Processes = &processes{Table: table, lender: lender{host: h}}
	h.openStore()
	return h, nil
}

type processes struct {
	*proc.Table
	memo   proc.Memo
	lender lender
	// pipeline is awaited before the first scan. A keeper takes nothing but its own job, and need not wait.
	pipeline sync.Once
}

func (p *processes) Scan(ctx context.Context, want job.Interest) (*job.Snapshot, error) {
	if !p.lender.host.Keeper {
		p.pipeline.Do(p.AwaitPipeline)
	}
	return p.lender.scan(ctx, want, p.Table.Scan)
}

func (p *processes) Rescan(ctx context.Context, want job.Interest) (*job.Snapshot, error) {
	return p.lender.scan(ctx, want, func(ctx context.Context, want job.Interest) (*job.Snapshot, error) {
		return p.Table.Rescan(ctx, want, &p.memo)
	})
}

type devices struct {
	*gpu.Set
	table *proc.Table
}

// Detach implements Devices for NVIDIA's MPS, whose clients name their server in a variable.
func (d devices) Detach(clients []*job.Process) error {
	var pids []int
	for _, p := range clients {
		if slices.ContainsFunc(p.Holds, func(hold job.Hold) bool { return d.NVIDIA.Owns(hold.Node) }) {
			pids = append(pids, p.PID)
		}
	}
	found, err := d.table.ReadAll(pids, job.Interest{Full: true})
	byServer := map[string][]int{}
	for pid, p := range found {
		dir := p.Env.Get(nvidia.MPSPipeVar)
		byServer[dir] = append(byServer[dir], pid)
	}
	exists := func(pid int) bool { return d.table.Leader(pid) != 0 }
	for dir, pids := range byServer {
		err = errors.Join(err, d.NVIDIA.DetachMPS(dir, pids, exists))
	}
	return err
}

func (d devices) Driver(ctx context.Context, devices []job.Occupancy) job.Driver {
	if !slices.ContainsFunc(devices, func(o job.Occupancy) bool { return o.Vendor == "nvidia" }) {
		return job.Driver{Version: d.NVIDIA.LoadedVersion()}
	}
	return d.NVIDIA.Driver(ctx)
}

type sockets struct{}

func (sockets) TryLock(a control.Address) (func(), bool) { return control.Lock(a) }

func (sockets) Listens(a control.Address) bool { return control.Listens(a) }

func (sockets) Send(a control.Address, request control.Request) (Call, error) {
	call, err := control.Send(a, request)
	if err != nil {
		return nil, err
	}
	return call, nil
}

type cgroups struct{}

func (cgroups) Release(dir string, uid int, vacate bool) {
	// A user's record may name any run's cgroup.
	var stat syscall.Stat_t
	if syscall.Lstat(dir, &stat) != nil || int(stat.Uid) != uid {
		return
	}
	if vacate {
		cgroup.Vacate(dir)
	}
	cgroup.Remove(dir)
}

func (cgroups) Beneath() map[job.RunID]string { return cgroup.Beneath() }

func (cgroups) RemoveEmpty(dir string) { _ = os.Remove(dir) } // The kernel refuses one in use.

type kernelLog struct{ runner *child.Runner }

func (l kernelLog) Read() ([]job.KernelEvent, error) { return klog.Read(l.runner) }
func (kernelLog) NoteReset(bus string) error         { return klog.NoteReset(bus) }

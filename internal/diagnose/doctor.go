package diagnose

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
)

// Machine is all that a check of a machine's health has found.
type Machine struct {
	// Layers holds, for each way of tracking, why it does not work; nil if it does.
	Layers   map[job.Layer]error
	StateErr error
	Devices  []job.Occupancy
	// DriverErrs are the drivers that failed.
	DriverErrs []error
	Driver     job.Driver
	// DriverLate means that there was no time left for the driver to say whether it needs recovery.
	DriverLate bool
	Log        []job.KernelEvent
	LogErr     error
	Jobs       []job.Job
	// UID is who is asking.
	UID int
	// Stuck are the processes that are dying, and do not get any further.
	Stuck []job.Diagnosis
	// Schedulers, if set, are all that may hand out this machine's GPUs.
	Schedulers []job.Traits
}

type checks []job.Check

func (c *checks) add(status job.Status, name, detail, advice string) {
	*c = append(*c, job.Check{Name: name, Status: status, Detail: detail, Advice: advice})
}

// Doctor turns what was found into checks.
func Doctor(m Machine) []job.Check {
	var c checks
	c.tracking(m)
	c.driver(m)
	c.devices(m)
	c.log(m)
	c.processes(m)
	c.strays(m)
	return c
}

func (c *checks) tracking(m Machine) {
	for _, l := range []struct {
		job.Layer
		gain string
	}{
		// Without lingering, a user's scopes are ended at logout.
		{job.LayerCgroup, "first `loginctl enable-linger`, or logout will end the run; then use a delegated cgroup: " +
			"systemd-run --user --scope -p Delegate=yes quench run ..."},
		{job.LayerSubreaper, "use Linux 3.4 or later"},
		{job.LayerTag, "have the hard limit on `locks` set to unlimited in limits.conf"},
		{job.LayerMarker, ""},
		{job.LayerGID, "run as root, with --track-gid"},
		{job.LayerAccount, "run as root, with --as"},
	} {
		if err := m.Layers[l.Layer]; err != nil {
			c.add(job.StatusInfo, "layer "+string(l.Layer), err.Error(), l.gain)
		} else {
			c.add(job.StatusOK, "layer "+string(l.Layer), "works", "")
		}
	}
	if m.StateErr != nil {
		c.add(job.StatusInfo, "records", m.StateErr.Error(), "set QUENCH_STATE_DIR to a folder on a local disk")
	}
}

func (c *checks) driver(m Machine) {
	for _, err := range m.DriverErrs {
		advice := "sudo quench recover --gpu 0 --up-to reload"
		if i := slices.IndexFunc(m.Devices, func(o job.Occupancy) bool { return o.Problem != "" }); i >= 0 {
			advice = recoverCommand(m.Devices[i]) + " --up-to reload"
		}
		if strings.Contains(err.Error(), "version mismatch") {
			advice = "the library was upgraded under the loaded driver; reboot, or: " + advice
		} else if errors.Is(err, job.ErrCannotAsk) {
			advice = "put a working nvidia-smi on PATH; this says nothing of the GPUs' health"
		}
		c.add(job.StatusAttention, "driver", err.Error(), advice)
	}
	switch {
	case len(m.Devices) == 0 && len(m.DriverErrs) == 0:
		c.add(job.StatusOK, "driver", "this machine has no GPU", "")
	case len(m.DriverErrs) == 0:
		c.add(job.StatusOK, "driver", fmt.Sprintf("answers for %d device(s)", len(m.Devices)), "")
	}
	version := m.Driver.Version
	major, minor := parseVersion(version)
	switch {
	case version == "":
	case major < 352 || major == 352 && minor < 99:
		advice := "users have reported unkillable processes after Ctrl-C cured by 352.99, " +
			"and GPU memory left under Ray cured by 515; an upgrade may help"
		c.add(job.StatusInfo, "driver version", "NVIDIA "+version, advice)
	case major < 515:
		advice := "users have reported GPU memory left after Ctrl-C under Ray cured by 515; an upgrade may help"
		c.add(job.StatusInfo, "driver version", "NVIDIA "+version, advice)
	default:
		c.add(job.StatusOK, "driver version", "NVIDIA "+version, "")
	}
	switch m.Driver.Persistence {
	case "Disabled":
		advice := "sudo systemctl enable --now nvidia-persistenced"
		c.add(job.StatusInfo, "persistence mode", "off, so every query waits for the driver to start", advice)
	case "Enabled":
		c.add(job.StatusOK, "persistence mode", "on", "")
	}
}

func parseVersion(version string) (major, minor int) {
	parts := strings.Split(version+".", ".")
	// A version that is not a number reads as old. That is harmless, since it only leads to a suggestion.
	major, _ = strconv.Atoi(parts[0])
	minor, _ = strconv.Atoi(parts[1])
	return major, minor
}

func (c *checks) devices(m Machine) {
	for _, o := range m.Devices {
		if o.Unasked {
			continue
		}
		name := fmt.Sprint("gpu ", o.Index)
		advice := recoverCommand(o)
		if word := m.Driver.Recovery[o.UUID]; o.Problem != "" {
			c.add(job.StatusAttention, name, o.Problem, advice)
		} else if NeedsReset(word) {
			c.add(job.StatusAttention, name, "the driver says that it needs recovery: "+word, advice)
		}
		if o.Likely == "" {
			continue
		}
		amount := "some memory"
		status := job.StatusInfo
		if leaks(o) {
			status = job.StatusAttention
		}
		if o.Unexplained != nil {
			amount = fmt.Sprint(*o.Unexplained>>20, " MiB")
		}
		c.add(status, name, amount+" unexplained; likely "+o.Likely, "quench gpu")
	}
}

// leaks reports whether a device's unexplained memory calls for attention. In some containers
// the driver lists nobody, so a live but unproven holder may well explain the memory.
func leaks(o job.Occupancy) bool {
	return !o.Unasked && o.Likely != "" && (len(o.Ghosts()) > 0 || judge.Leaked(o))
}

func (c *checks) log(m Machine) {
	if m.LogErr != nil {
		c.add(job.StatusInfo, "kernel log", m.LogErr.Error(), "root would see Xids and hung tasks: sudo quench doctor")
		return
	}
	// Each kind of event is reported once for each GPU or task, by its last line.
	kind := func(e job.KernelEvent) string {
		if e.Hung {
			return fmt.Sprint("hung task ", e.Task)
		} else if e.Xid != 0 {
			return fmt.Sprintf("xid %d on %s", e.Xid, e.Bus)
		}
		return "gpu at " + e.Bus
	}
	last, count := map[string]int{}, map[string]int{}
	for i, e := range m.Log {
		last[kind(e)] = i
		count[kind(e)]++
	}
	for i, e := range m.Log {
		if last[kind(e)] != i {
			continue
		}
		status, meaning, advice := judgeEvent(e, m)
		c.add(status, kind(e), fmt.Sprintf("%s (%d time(s)): %.300s", meaning, count[kind(e)], e.Line), advice)
	}
	if len(m.Log) == 0 {
		c.add(job.StatusOK, "kernel log", "no Xid or hung task", "")
	}
}

func judgeEvent(e job.KernelEvent, m Machine) (status job.Status, meaning, advice string) {
	if e.Hung {
		where := Culprit(e.Frames)
		// A task that is still stuck elsewhere is found among the processes.
		status = job.StatusInfo
		if where == job.CulpritGPU && e.Cured {
			return status, "was blocked in " + place(where), "none: a GPU has been reset since"
		}
		if where == job.CulpritGPU {
			status = job.StatusAttention
		}
		return status, "blocked in " + place(where), remedy(where)[len(remedy(where))-1]
	}
	meaning, a := explain(e)
	if a < resetGPU {
		return job.StatusInfo, meaning, "action: " + a.String()
	}
	if e.Cured {
		return job.StatusInfo, meaning, "none: the GPU has been reset since"
	}
	onBus := func(o job.Occupancy) bool { return e.Bus != "" && strings.HasPrefix(o.Bus, e.Bus) }
	i := slices.IndexFunc(m.Devices, onBus)
	if i < 0 {
		return job.StatusAttention, meaning, a.String()
	}
	if m.DriverLate && m.Devices[i].Problem == "" {
		return job.StatusInfo, meaning, "the driver did not say in time if that is cured; raise --driver-timeout"
	}
	if m.Driver.Recovery[m.Devices[i].UUID] == "None" && m.Devices[i].Problem == "" {
		return job.StatusInfo, meaning, "the driver says that the GPU needs no recovery now"
	}
	advice = strings.Replace(a.String(), unplaced, fmt.Sprint("--gpu ", m.Devices[i].Index), 1)
	return job.StatusAttention, meaning, advice
}

func (c *checks) processes(m Machine) {
	before := len(*c)
	for _, j := range m.Jobs {
		if j.Leftover() {
			detail := fmt.Sprintf("%s has ended (%s), and has %d process(es)", j.ID, j.Why, len(j.Members))
			c.add(job.StatusAttention, "leftover", detail, "quench sweep --settle 0")
		}
		if j.Orphan {
			c.add(job.StatusInfo, "orphan", j.OrphanNote(), j.FreeCommand(m.UID))
		}
	}
	for _, d := range m.Stuck {
		detail := fmt.Sprintf("pid %d (%.80s) is %s: %s", d.PID, d.Command, d.Cause, d.Summary)
		advice := fmt.Sprint("quench why ", d.PID)
		if device, found := deviceOf(d, m.Devices); found && MayBeOnGPU(d) {
			advice = recoverCommand(device) + "   # for the evidence: " + advice
		}
		c.add(job.StatusAttention, "unkillable", detail, advice)
	}
	if len(*c) == before {
		c.add(job.StatusOK, "processes", "no leftover or unkillable process", "")
	}
}

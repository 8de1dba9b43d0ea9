package pbs

import (
	"os"
	"strconv"
	"syscall"

	"github.com/quench-run/quench/internal/authority"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/pattern"
)

// spoolFile matches the files in which pbs_mom collects a job's output until the job ends. It leaves
// out Torque's 45-2.server for the subjob 45[2].server, which qstat would call unknown while it runs.
var spoolFile = pattern.Lazy(`^/.*/spool/(\d+(?:\[\d+\])?\.[\w.-]+)\.(?:OU|ER)(?: \(deleted\))?$`)

// spooledTo returns the one job whose spool files p writes to, and a descriptor by which it does. The id may be "".
func spooledTo(p *job.Process) (id string, fd int) {
	for i, target := range []string{p.Stdout, p.Stderr} {
		match := spoolFile().FindStringSubmatch(target)
		if match == nil {
			continue
		}
		if id != "" && id != match[1] {
			return "", 0
		}
		id = match[1]
		fd = i + 1
	}
	return id, fd
}

// isStray reports whether p is a user's orphan that no login, run or batch system lays a claim to. parent may be nil.
func isStray(p, parent *job.Process, machine job.Machine) bool {
	orphan := p.PPID == 1 || parent != nil && parent.Comm == "systemd"
	claimed := p.Tag.OfRun() || p.Env.Get(idVar) != "" || authority.InAnothersJob(p, Kind, machine)
	return orphan && !claimed && p.Anonymous() && p.UID != 0
}

// bySpoolFile recognises a process that has shed the job's variables, but has kept its output.
func (p *PBS) bySpoolFile(process *job.Process, snapshot *job.Snapshot) (job.Recognition, bool) {
	id, fd := spooledTo(process)
	if !validID(id) || !isStray(process, authority.ParentOf(process, snapshot, p.machine), p.machine) {
		return job.Recognition{}, false
	}
	// A prologue writes there too, and so does a service that it has started under another account.
	return authority.Recognised(Kind, id, job.ByLogFile), p.ownsFile(process, fd)
}

// ownsFile reports whether the file behind a descriptor belongs to the process's user.
func (p *PBS) ownsFile(process *job.Process, fd int) bool {
	err := p.machine.As(&job.Process{UID: os.Geteuid()}, func() error {
		var file syscall.Stat_t
		err := syscall.Stat("/proc/"+strconv.Itoa(process.PID)+"/fd/"+strconv.Itoa(fd), &file)
		if err == nil && int(file.Uid) != process.UID {
			return os.ErrPermission
		}
		return err
	})
	return err == nil
}

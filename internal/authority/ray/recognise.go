// Package ray recognises what Ray's workers have started, and asks the
// cluster's dashboard whether their jobs have ended.
package ray

import (
	"bytes"
	"io"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/authority"
	"github.com/quench-run/quench/internal/job"
)

// Kind is how Ray's jobs are written: ray:01000000.
const Kind job.Kind = "ray"

const (
	// noJob is the id of a worker that was started before it had a job.
	noJob = "ffffffff"
	// namelessPrefix starts the id of the orphans that do not say whose they are.
	namelessPrefix = "raylet-"
	// sessionPrefix starts a session's own folder, and not the link to the latest.
	sessionPrefix = "session_2"
)

// Ray implements job.Authority.
type Ray struct {
	// address is the dashboard that the user named, or "".
	address string
	machine job.Machine

	mu sync.Mutex
	// logJobs caches the job that each worker's log names.
	logJobs map[string]string
	// raylets are those seen in the last snapshot.
	raylets []*job.Process
}

// New returns the authority. Without an address, it asks the local raylet's dashboard.
func New(address string, machine job.Machine) *Ray {
	return &Ray{address: address, machine: machine, logJobs: map[string]string{}}
}

// Traits implements job.Authority. Detached actors and idle workers outlive their job.
func (*Ray) Traits() job.Traits {
	traits := authority.Scheduler(Kind)
	traits.Residents = true
	return traits
}

// Interest implements job.Authority.
func (*Ray) Interest() job.Interest {
	return job.Interest{Env: []string{attribute.RayletVar + "=", attribute.RaySubmittedVar + "="}}
}

// workerLog is logs/worker-<worker id>-<job>-<pid>.out, which a worker's
// children inherit as their output even when they have left it.
type workerLog struct {
	path, job, session string
	pid                int
}

func logOf(p *job.Process) (log workerLog, ok bool) {
	for _, file := range []string{p.Stdout, p.Stderr} {
		base := path.Base(strings.TrimSuffix(file, " (deleted)"))
		name := strings.TrimSuffix(strings.TrimSuffix(base, ".out"), ".err")
		if parts := strings.Split(name, "-"); len(parts) == 4 && parts[0] == "worker" {
			pid, err := strconv.Atoi(parts[3])
			session := path.Base(path.Dir(path.Dir(file)))
			return workerLog{path: file, job: parts[2], session: session, pid: pid}, err == nil
		}
	}
	return log, false
}

func validJob(id string) bool {
	_, err := strconv.ParseUint(id, 16, 32)
	return err == nil && len(id) == len(noJob) && id != noJob
}

// jobInLog reads the :job_id: line, which is right even when the name is not.
func (r *Ray) jobInLog(p *job.Process, log workerLog) string {
	key := strconv.Itoa(p.UID) + log.path // Another user can have another file under the same path.
	if id := r.logJobs[key]; id != "" {
		return id
	}
	fd := "1"
	if log.path != p.Stdout {
		fd = "2"
	}
	head, _ := authority.ReadAs(r.machine, p, func() ([]byte, error) {
		// Through the descriptor, this works in a container and after deletion.
		file, err := os.OpenFile("/proc/"+strconv.Itoa(p.PID)+"/fd/"+fd, os.O_RDONLY|syscall.O_NONBLOCK, 0)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		return io.ReadAll(io.LimitReader(file, 64<<10))
	})
	_, rest, _ := bytes.Cut(append([]byte{'\n'}, head...), []byte("\n:job_id:"))
	line, _, _ := bytes.Cut(rest, []byte{'\n'})
	if id := string(bytes.TrimSpace(line)); validJob(id) {
		r.logJobs[key] = id
	}
	return r.logJobs[key]
}

// Recognise implements job.Authority.
func (r *Ray) Recognise(snapshot *job.Snapshot) map[int]job.Recognition {
	const maxCached = 10000
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.logJobs) > maxCached {
		clear(r.logJobs)
	}
	r.raylets = r.rayletsOf(snapshot)
	return authority.Each(snapshot, r.machine, func(p *job.Process) (job.Recognition, bool) {
		raylet := p.Env.Get(attribute.RayletVar)
		if p.Comm == "raylet" || p.Comm == "gcs_server" {
			return job.Recognition{}, true
		}
		if found, submitted := submissionOf(p, r.raylets); submitted {
			return found, true
		}
		if !authority.IsNumber(raylet) {
			return job.Recognition{}, false
		}
		found := authority.Recognised(Kind, p.Env.Get("RAY_JOB_ID"), job.ByMarker)
		if log, ok := logOf(p); ok && validJob(log.job) {
			found = authority.Recognised(Kind, log.job, job.ByLogFile)
		} else if ok && !validJob(found.Owner.ID) {
			found = authority.Recognised(Kind, r.jobInLog(p, log), job.ByLogFile)
		}
		known := validJob(found.Owner.ID)
		if !known && r.orphaned(p, snapshot) {
			known = true
			found = authority.Recognised(Kind, namelessPrefix+raylet, job.ByMarker)
			found.Nameless = true
		}
		found.Scope = raylet
		return found, known
	})
}

// rayletsOf returns the live raylets that a snapshot's processes name.
func (r *Ray) rayletsOf(snapshot *job.Snapshot) (raylets []*job.Process) {
	seen := map[[2]int]bool{}
	for _, p := range snapshot.Processes {
		pid := pidOf(p.Env.Get(attribute.RayletVar))
		if pid == 0 || seen[[2]int{pid, p.UID}] {
			continue
		}
		seen[[2]int{pid, p.UID}] = true
		if live := r.machine.Read(pid); live != nil && live.Comm == "raylet" && live.UID == p.UID {
			raylets = append(raylets, live)
		}
	}
	return raylets
}

// orphaned reports whether p came from a worker, and has lost its line to it.
func (r *Ray) orphaned(p *job.Process, snapshot *job.Snapshot) bool {
	parent := authority.ParentOf(p, snapshot, r.machine)
	return parent == nil && p.PPID == 1 || parent != nil && parent.Comm != "raylet" && parent.Env.Get(attribute.RayletVar) == ""
}

// apart picks out what the driver of a job may have started, but is not that job:
// Ray's own services, and the drivers of other jobs.
func apart(id string) func(*job.Process) bool {
	return func(p *job.Process) bool { return ofCluster(p) || drives(p, "") && !drives(p, id) }
}

func ofCluster(p *job.Process) bool {
	return attribute.RayService(p) || strings.Contains(p.Command(), "ray start")
}

// rayletOf returns the PID of the raylet that a job's scope names: by that number, or
// by its session. It is 0 if no raylet here has that session.
func (r *Ray) rayletOf(subject job.Subject) int {
	scope := subject.Scope
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, raylet := range r.raylets {
		inSession := strings.HasPrefix(scope, sessionPrefix) && strings.Contains(raylet.Command(), "/"+scope+"/")
		if inSession && speaksFor(raylet, subject) {
			return raylet.PID
		}
	}
	return pidOf(scope)
}

// speaksFor reports whether a raylet may be believed about a job. Anyone can start a process of that name.
func speaksFor(raylet *job.Process, subject job.Subject) bool {
	sameUser := func(p *job.Process) bool { return p.UID == raylet.UID }
	return raylet.UID == 0 || slices.ContainsFunc(subject.Processes, sameUser)
}

func pidOf(text string) int {
	pid, _ := strconv.ParseUint(text, 10, 31)
	return int(pid)
}

package ray

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/authority"
	"github.com/quench-run/quench/internal/job"
)

// cluster is what one dashboard said.
type cluster struct {
	session string
	jobs    []rayJob
	actors  []actor
	err     error
}

func (d dashboard) read(ctx context.Context) *cluster {
	c := &cluster{session: d.session(ctx)}
	// Jobs are read before actors, because a job that has ended makes no new detached actor.
	c.jobs, c.err = d.jobs(ctx)
	if c.err == nil {
		c.actors, c.err = d.liveActors(ctx)
	}
	return c
}

// Ask implements job.Authority. It asks each cluster once for each user, and no user's waits for another's.
func (r *Ray) Ask(ctx context.Context, subjects []job.Subject) []job.Answer {
	ask := func(some []job.Subject) []job.Answer { return r.ask(ctx, some) }
	return authority.Apart(subjects, authority.UserOf, ask)
}

func (r *Ray) ask(ctx context.Context, subjects []job.Subject) []job.Answer {
	clusters := map[dashboard]*cluster{}
	read := func(d dashboard) *cluster {
		if clusters[d] == nil {
			clusters[d] = d.read(ctx)
		}
		return clusters[d]
	}
	answers := make([]job.Answer, len(subjects))
	for i, subject := range subjects {
		answers[i] = r.answer(subject, read)
		if answers[i].Failed {
			// Any live worker may be a detached actor, for all that is known.
			answers[i].Stays = func(p *job.Process) bool { return r.worker(p, subject) != nil }
		}
	}
	return answers
}

func (r *Ray) answer(subject job.Subject, read func(dashboard) *cluster) job.Answer {
	// Job ids repeat in every cluster, so the answer must be from this one's.
	session := ""
	if strings.HasPrefix(subject.Scope, sessionPrefix) {
		session = subject.Scope
	}
	for _, p := range subject.Processes {
		if log, ok := logOf(p); ok && strings.HasPrefix(log.session, sessionPrefix) {
			session = log.session
		}
	}
	if strings.HasPrefix(subject.Owner.ID, namelessPrefix) && session == "" {
		if slices.ContainsFunc(subject.Processes, inOurNamespace) && r.rayletDead(subject) {
			return diedWithItsRaylet()
		}
		return job.Answer{Verdict: job.Unknown, Why: "a Ray worker started it, but nothing says for which job"}
	}
	isIts := func(c *cluster) bool { return session == "" || c.session == "" || c.session == session }
	if r.address != "" {
		if c := read(r.given()); isIts(c) {
			return r.judge(c, subject)
		}
	}
	if !slices.ContainsFunc(subject.Processes, inOurNamespace) {
		return job.Failure(errors.New("it is in another PID namespace, so its raylet cannot be found; give --ray URL"))
	}
	if r.rayletDead(subject) {
		return diedWithItsRaylet()
	}
	raylet := r.machine.Read(r.rayletOf(subject))
	if raylet == nil || !speaksFor(raylet, subject) {
		return job.Failure(errors.New("its raylet is not to be seen, " +
			"and may be hidden from this user or on another machine; give --ray URL"))
	}
	d, err := r.dashboardOf(raylet)
	if err != nil {
		return job.Failure(err)
	}
	if c := read(d); isIts(c) {
		return r.judge(c, subject)
	}
	return job.Failure(fmt.Errorf("the dashboard at %s is another cluster's; give --ray URL", d.base))
}

func diedWithItsRaylet() job.Answer {
	return job.Answer{Verdict: job.Ended, Absent: true, Why: "its raylet is dead, and every worker with it"}
}

// rayletDead is false unless the raylet is known to have been on this machine. A batch job
// takes its submitter's variables to any machine, but it does not take a worker's log.
func (r *Ray) rayletDead(subject job.Subject) bool {
	pid := r.rayletOf(subject)
	raylet := r.machine.Read(pid)
	// A PID of 0 means that no raylet of the session was seen, which does not prove that it is dead.
	if pid == 0 || r.machine.Hidden(pid) {
		return false
	}
	startedAfter := func(p *job.Process) bool { return raylet.Start <= p.Start }
	if raylet != nil && slices.ContainsFunc(subject.Processes, startedAfter) {
		return false
	}
	return slices.ContainsFunc(subject.Processes, func(p *job.Process) bool {
		_, logged := logOf(p)
		return logged || !authority.InAnothersJob(p, Kind, r.machine)
	})
}

func inOurNamespace(p *job.Process) bool {
	theirs, err := os.Readlink("/proc/" + strconv.Itoa(p.PID) + "/ns/pid")
	if errors.Is(err, os.ErrNotExist) { // A stop asks again about processes that it has ended.
		return p.InnerPID == 0
	}
	ours, _ := os.Readlink("/proc/self/ns/pid")
	return err == nil && theirs == ours
}

func (r *Ray) judge(c *cluster, subject job.Subject) job.Answer {
	if c.err != nil {
		return job.Failure(c.err)
	}
	id := subject.Owner.ID
	var detached []int
	for _, a := range c.actors {
		if a.Job == id && a.State != "DEAD" && (a.Detached == nil || *a.Detached) {
			detached = append(detached, a.PID)
		}
	}
	goes := descendantsOfLogged(subject.Processes, func(p *job.Process) bool { return r.worker(p, subject) == nil })
	answer := job.Answer{Stays: func(p *job.Process) bool { return !goes[p.ID] && r.stays(p, subject, detached) }}
	i := slices.IndexFunc(c.jobs, func(j rayJob) bool { return j.ID == id || j.Submission == id })
	notAWorker := func(p *job.Process) bool { return r.worker(p, subject) != p && !watchesSupervisor(p) }
	switch {
	case i < 0 && len(detached) > 0: // Ray's own jobs are not listed
		answer.Verdict = job.Wanted
		answer.Why = "it has a live detached actor"
	case i < 0 && !slices.ContainsFunc(subject.Processes, notAWorker):
		answer.Verdict = job.Wanted
		answer.Why = "only Ray's own workers are left"
	case i < 0:
		return job.Failure(errors.New("the Ray dashboard does not list it"))
	case slices.Contains([]string{"SUCCEEDED", "FAILED", "STOPPED"}, c.jobs[i].Status):
		answer.Verdict = job.Ended
		answer.Why = c.jobs[i].Status
		if c.jobs[i].Ended > 0 {
			answer.EndedAt = time.UnixMilli(c.jobs[i].Ended)
		}
	default:
		answer.Verdict = job.Wanted
		answer.Why = c.jobs[i].Status
	}
	return answer
}

// worker returns the live worker that p is, or came from; or nil.
func (r *Ray) worker(p *job.Process, subject job.Subject) *job.Process {
	raylet := r.rayletOf(subject)
	if log, ok := logOf(p); ok && log.pid != p.PID {
		if w := r.machine.Read(log.pid); w != nil && w.Start <= p.Start {
			return w
		}
	} else if ok {
		return p
	}
	for p != nil && p.PPID != raylet {
		p = r.machine.Read(p.PPID)
	}
	return p
}

// descendantsOfLogged returns the processes with the log of a worker that has died, and all beneath them.
// A child that has redirected its output says nothing by itself once its parent has been stopped.
func descendantsOfLogged(processes []*job.Process, workerIsDead func(*job.Process) bool) map[job.ID]bool {
	seeds := slices.DeleteFunc(slices.Clone(processes), func(p *job.Process) bool {
		_, logged := logOf(p)
		return !logged || !inOurNamespace(p) || !workerIsDead(p)
	})
	found := map[job.ID]bool{}
	for _, p := range job.NewSnapshot(slices.Clone(processes)).Beneath(seeds).Processes {
		found[p.ID] = true
	}
	return found
}

// stays reports whether p outlives its job by design. detached are the PIDs of
// the job's live detached actors, on whichever node.
func (r *Ray) stays(p *job.Process, subject job.Subject, detached []int) bool {
	if !inOurNamespace(p) { // Ray's PIDs are not ours, so nothing can be ruled out
		return len(detached) > 0 || strings.HasPrefix(p.Command(), "ray::IDLE")
	}
	w := r.worker(p, subject)
	_, logged := logOf(p)
	switch {
	case w == nil: // without a log, it may be a detached actor's daemon
		return !logged && len(detached) > 0
	case slices.Contains(detached, w.PID):
		return true
	case strings.HasPrefix(w.Command(), "ray::IDLE"):
		return w.PID == p.PID && !r.machine.UsesGPU(p)
	}
	return len(detached) > 0 // a busy worker may be running their tasks
}

// reachable returns the dashboard for a cancel, or for finding nodes.
func (r *Ray) reachable(id string, here []job.Subject) (dashboard, error) {
	if r.address != "" {
		return r.given(), nil
	}
	var scopes []string
	var its job.Subject
	for _, subject := range here {
		if subject.Owner.ID == id {
			its = subject
			scopes = job.Union(scopes, []string{subject.Scope})
		}
	}
	r.mu.Lock()
	raylets := r.raylets
	r.mu.Unlock()
	if len(scopes) == 1 {
		raylets = []*job.Process{r.machine.Read(r.rayletOf(its))}
	}
	switch {
	case len(scopes) > 1 || len(raylets) > 1:
		return dashboard{}, fmt.Errorf("%w: several Ray clusters run here; pick from `quench ls`, and use --pid",
			job.ErrAmbiguous)
	case len(raylets) == 0 || raylets[0] == nil:
		return dashboard{}, fmt.Errorf("%w: no raylet runs here; give --ray URL", job.ErrNoSuchJob)
	}
	return r.dashboardOf(raylets[0])
}

func (r *Ray) find(ctx context.Context, id string, here []job.Subject) (dashboard, rayJob, error) {
	d, err := r.reachable(id, here)
	if err != nil {
		return d, rayJob{}, err
	}
	jobs, err := d.jobs(ctx)
	if i := slices.IndexFunc(jobs, func(j rayJob) bool { return j.ID == id || j.Submission == id }); i >= 0 {
		return d, jobs[i], nil
	}
	if err == nil {
		err = job.ErrNoSuchJob
	}
	return d, rayJob{}, err
}

// Resolve implements job.Authority. It takes a submission's id too.
func (r *Ray) Resolve(ctx context.Context, id string, here []job.Subject) (job.Resolution, error) {
	d, j, err := r.find(ctx, id, here)
	if err != nil {
		return job.Resolution{}, err
	}
	ids := slices.DeleteFunc([]string{j.ID, j.Submission}, func(id string) bool { return id == "" })
	resolution := job.Resolution{IDs: ids, Nodes: d.nodes(ctx)}
	if !slices.ContainsFunc(resolution.Nodes, isLocal) {
		return resolution, nil
	}
	// Workers run under the account of their cluster, whoever has started the job.
	uid, known := r.account()
	resolution.OutOfReach = !known && os.Geteuid() != 0
	if known {
		resolution.Users = []string{strconv.Itoa(uid)}
	}
	if driver := r.localDriver(j); driver != nil {
		resolution.Users = append(resolution.Users, strconv.Itoa(driver.UID))
	}
	return resolution, nil
}

// localDriver returns the driver of a job, if that is to be seen on this machine.
func (r *Ray) localDriver(j rayJob) *job.Process {
	driver := r.machine.Read(pidOf(j.Driver.PID))
	if driver == nil || !isLocal(j.Driver.Node) || !drives(driver, j.ID) {
		return nil
	}
	return driver
}

// account returns the user of the raylets on this machine, if those that can be seen have just one.
func (r *Ray) account() (uid int, known bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.raylets) == 0 {
		return 0, false
	}
	uid = r.raylets[0].UID
	return uid, !slices.ContainsFunc(r.raylets, func(p *job.Process) bool { return p.UID != uid })
}

// Cancel implements job.Authority. Ray can stop a submitted job; any other
// ends only when its driver does.
func (r *Ray) Cancel(ctx context.Context, id string, here []job.Subject) (job.Cancellation, error) {
	d, j, err := r.find(ctx, id, here)
	switch {
	case err != nil || j.Status != "RUNNING" && j.Status != "PENDING":
		return job.Cancellation{}, err
	case j.Submission != "":
		_, err := call[struct{}](ctx, d, http.MethodPost, "/api/jobs/"+url.PathEscape(j.Submission)+"/stop")
		return job.Cancellation{}, err
	}
	driver := r.localDriver(j)
	if driver != nil && (d.user == 0 || d.user == driver.UID || driver.UID == os.Geteuid() && driver.UID != 0) {
		// A driver that started the cluster is the raylet's parent.
		return job.Cancellation{Drivers: []*job.Process{driver}, Apart: apart(id)}, nil
	}
	const text = "%w, and that is not here or is another user's: on %s, run quench cancel --pid %s"
	return job.Cancellation{}, fmt.Errorf(text, job.ErrDriverLives, j.Driver.Node, job.ShellQuote(j.Driver.PID))
}

func isLocal(address string) bool {
	addresses, _ := net.InterfaceAddrs() // without them, the driver is taken to be elsewhere
	return slices.ContainsFunc(addresses, func(a net.Addr) bool {
		network, ok := a.(*net.IPNet)
		return ok && network.IP.String() == address
	})
}

// drives reports whether p has the log of a job's driver open; with no id, of any job's.
func drives(p *job.Process, id string) bool {
	dir := "/proc/" + strconv.Itoa(p.PID) + "/fd/"
	fds, _ := os.ReadDir(dir)
	return slices.ContainsFunc(fds, func(fd os.DirEntry) bool {
		target, _ := os.Readlink(dir + fd.Name())
		return strings.Contains(target, "-core-driver-"+id)
	})
}

func (d dashboard) nodes(ctx context.Context) (addresses []string) {
	nodes, _ := list[node](ctx, d, "nodes", "") // there may be other sources of nodes
	for _, n := range nodes {
		if n.State == "ALIVE" {
			addresses = append(addresses, n.Address)
		}
	}
	return addresses
}

// Nodes implements job.NodeLister.
func (r *Ray) Nodes(ctx context.Context, _ string) []string {
	d, err := r.reachable("", nil)
	if err != nil {
		return nil
	}
	return d.nodes(ctx)
}

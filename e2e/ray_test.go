//go:build linux

package e2e

import (
	_ "embed"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/sandbox"
)

//go:embed testdata/ray_driver.py
var rayDriver string

const rayCommand = "ray/bin/ray"

// rayNode is what every node of the test's cluster is started with.
func rayNode() []string {
	return []string{installed(rayCommand), "start", "--block", "--node-ip-address=127.0.0.1", "--num-cpus=1", "--object-store-memory=100000000", "--disable-usage-stats"}
}

// forRay prepares a box for Ray. That calls outside addresses even with its usage
// statistics off; these settings stop that, and the sandbox has no route anyway.
func (b *box) forRay() *box {
	b.must(sandbox.Private(0))
	b.write("ray_bootstrap_config.yaml", "provider: {type: local}\n")
	b.write("driver.py", rayDriver)
	return b.with("RAY_USAGE_STATS_ENABLED=0", "RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0",
		// This Ray's metrics exporter reads the environment while a new worker changes it, which can crash the worker.
		"RAY_enable_open_telemetry=0",
		"RAY_GRAFANA_HOST=DISABLED", "RAY_DASHBOARD_STARTUP_TIMEOUT_S=110",
		"RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT=110",
		"PATH="+os.Getenv("PATH")+":"+filepath.Dir(installed(rayCommand)), "PYTHONUNBUFFERED=1")
}

func (b *box) rayHeadCommand() []string {
	return append(rayNode(), "--head", "--dashboard-host=127.0.0.1", "--temp-dir="+b.path("ray"))
}

func (b *box) rayHead() (*box, *proc) {
	b = b.forRay()
	head := b.start(b.rayHeadCommand()...)
	b.untilHas(head.out, "Ray runtime started")
	return b, head
}

// drive starts a driver, and returns it with its job's id.
func (b *box) drive(actors ...string) (*proc, string) {
	driver := b.start(append([]string{installed("ray/bin/python"), "driver.py"}, actors...)...)
	named := func() bool { return strings.Contains(b.read(actors[0]+".job"), "000000") }
	b.until("the id of the driver's job", func() bool { return named() || !driver.running() })
	if !named() {
		b.Fatalf("the driver has ended:\n%s", b.read(driver.err))
	}
	return driver, "ray:" + b.read(actors[0]+".job")
}

// rayCluster is a real Ray, on which a job is a driver with one actor that runs the script.
type rayCluster struct {
	root    *box
	head    *proc
	drivers map[string]*proc
}

func (r rayCluster) submit(folder *box) string {
	r.root.write(folder.path("driver.py"), rayDriver)
	driver, name := folder.drive("script")
	id := strings.TrimPrefix(name, "ray:")
	r.drivers[id] = driver
	return id
}

func (r rayCluster) remove(id string) {
	r.drivers[id].signal(syscall.SIGINT)
	r.drivers[id].wait()
}

// cancelled is whether the job has ended, since Ray has no other record of a driver's interruption.
func (r rayCluster) cancelled(id string) bool {
	response, err := http.Get("http://127.0.0.1:8265/api/jobs/" + id)
	r.root.must(err)
	defer response.Body.Close()
	var details struct{ Status string }
	r.root.must(json.NewDecoder(response.Body).Decode(&details))
	return details.Status != "RUNNING"
}

func (r rayCluster) crash() {
	// The head would end the whole cluster with its dashboard.
	r.head.signal(syscall.SIGSTOP)
	dashboard := r.root.write("dashboard", r.root.run("pgrep", "-o", "-f", "ray/dashboard/dashboard.py").exits(0).out)
	r.root.crashServer(r.root.pid(dashboard))
}

func rayOwner(t *testing.T, body func(owner)) {
	need(t, rayCommand)
	asRoot(t, func(b *box) {
		b, head := b.rayHead()
		body(owner{
			box: b, scheduler: rayCluster{b, head, map[string]*proc{}}, kind: "ray", escape: "open", needsVariables: true,
			own: []behaviour{{"the cluster's own processes and other jobs stay", func(o owner) {
				raysResidentsStay(o.box)
				equal(o.box, "the head lives", head.running(), true)
			}}},
			last: []behaviour{{"a dead raylet leaves nobody to ask", aDeadRayletEndsItsJobs}},
		})
	})
}

func raysResidentsStay(b *box) {
	interrupted, id := b.drive("plain", "detached")
	other, otherID := b.drive("other", "spawn")
	b.untilHas("second.job", "000000")
	plain, detached, kept := b.in("plain"), b.in("detached"), b.in("other")
	interrupted.signal(syscall.SIGINT)
	interrupted.wait()
	b.until("Ray to end the actor", func() bool { return !alive(plain.pid("worker")) && b.verdicts()[id] == job.Ended })
	plain.wantAlive()
	equal(b, "the other job", b.verdicts()[otherID], job.Wanted)

	b.sweepNow("--ray", "127.0.0.1:9").exits(1).says("dashboard")
	plain.wantAlive()
	idle := b.run("pgrep", "-f", "^ray::IDLE").out
	b.sweepNow().exits(0).says(id)
	plain.wantGone()
	for _, pid := range strings.Fields(idle) {
		b.run("kill", "-0", pid).exits(0)
	}
	detached.wantAlive()
	kept.wantAlive()
	equal(b, "the detached actor lives", alive(detached.pid("worker")), true)

	b.quench("cancel", "--grace", "2s", otherID).exits(0)
	kept.wantGone()
	other.wait()
	equal(b, "the driver's child lives", alive(b.pid("other.child")), false)
	equal(b, "the driver of another job that it started lives", alive(b.pid("second.pid")), true)
	b.quench("cancel", "--grace", "2s", "ray:"+b.read("second.job")).exits(0)

	submitted, redirected := b.in("submitted"), b.in("redirected")
	b.run(installed(rayCommand), "job", "submit", "--address", "http://127.0.0.1:8265", "--no-wait", "--submission-id", "sim", "--",
		"sh", "-c", "cd "+submitted.dir+"; setsid -f actor launch plain; cd "+redirected.dir+"; RAY_ADDRESS=auto setsid -f actor launch plain"+silenced+"; sleep 1000").exits(0)
	submitted.pid("ready")
	redirected.pid("ready")
	equal(b, "a submitted job", b.verdicts()["ray:sim"], job.Wanted)
	b.quench("cancel", "--user", "daemon", "ray:sim").exits(3).says("whom --user leaves out")
	submitted.wantAlive()
	b.quench("cancel", "--grace", "2s", "ray:sim").exits(0)
	submitted.wantGone()
	redirected.wantGone()
	// Its supervisor is of a job that Ray does not list, and leaves a `sleep 1`.
	b.sweepNow().exits(0)

	// Nothing says whose a prestarted worker's daemon is, once it has redirected its output.
	mute := b.in("mute")
	mute.with(fmt.Sprint("RAY_RAYLET_PID=", b.pidOf("raylet")), "RAY_JOB_ID=ffffffff").start("actor", "launch", "plain")
	mute.pid("ready")
	b.sweepNow().exits(0).says("nothing says for which job")
	mute.wantAlive()
	b.quench("cancel", id).exits(0).says("has lost its job's id")
	detached.wantAlive()
}

// aDeadRayletEndsItsJobs takes what raysResidentsStay has left. A local cluster dies like this with its driver.
func aDeadRayletEndsItsJobs(o owner) {
	raylet := o.pidOf("raylet")
	o.crashServer(raylet)
	o.in("detached").wantAlive()
	o.sweepNow().exits(0)
	o.in("detached").wantGone()
	o.in("mute").wantGone()
}

func TestARowLeavesTheRayClusterThatAnotherRowUses(t *testing.T) {
	need(t, rayCommand)
	asRoot(t, func(b *box) {
		b = b.forRay()
		b.sqlite("r.db", "INSERT INTO runs VALUES (1, 'running', NULL), (2, 'running', NULL), (3, 'running', NULL)")
		cancel := func(id string, flags ...string) result {
			return b.quench(slices.Concat([]string{"cancel", "--db", "r.db", "--table", "runs", "--match", "env:RUN_ID", "--grace", "2s"}, flags, []string{id})...)
		}
		daemonised := slices.DeleteFunc(b.rayHeadCommand(), func(word string) bool { return word == "--block" })
		b.with("RUN_ID=1").start(daemonised...).wait().exits(0)
		first, _ := b.with("RUN_ID=1").drive("first")
		second, _ := b.with("RUN_ID=2").drive("second")
		cancel("1").says("a service with a client outside the job")
		first.wait()
		b.pidOf("gcs_server")
		equal(b, "the other row's actor lives", alive(b.in("second").pid("worker")), true)

		b.with("RUN_ID=3").start(installed(rayCommand), "job", "submit", "--address", "http://127.0.0.1:8265", "--", "actor", "launch", "plain")
		b.until("the submission", func() bool { return len(b.run("pgrep", "-f", "^/bin/.*sh -c actor launch|^actor launch").out) > 0 })
		cancel("3").exits(1).says("ray job submit is only a client", "unverified")
		second.signal(syscall.SIGKILL)
		cancel("1", "--include-shared", "--now")
	})
}

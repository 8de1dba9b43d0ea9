//go:build linux

package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/report"
)

const mib = int64(1 << 20)

func twoGPUs() []string { return []string{"nvidia0", "nvidia1", "nvidiactl"} }

// realSMI is where .ci/run unpacks Debian's nvidia-smi.
const realSMI = "nvidia/nvidia-smi"

// round is how many queries one reading takes.
const round = 3

func buildNVML(dir string) error {
	if out, err := exec.Command("gcc", "-shared", "-fPIC", "-o", dir+"/libnvidia-ml.so.1", "testdata/nvml.c").CombinedOutput(); err != nil {
		return fmt.Errorf("build the stand-in NVML: %w\n%s", err, out)
	}
	return nil
}

// smi installs the real nvidia-smi, over a stand-in library with two GPUs. The script runs before each
// query, and sets used0, used1, apps and name as testdata/nvml.c takes them, or misbehaves. In it,
// `lives DIR` is whether an actor of that folder is alive.
func (b *box) smi(script string) {
	b.program("nvidia-smi", `PATH=/usr/bin:/bin; cd `+os.Getenv("HOME")+`; echo "$*" >> smi.log
lives() { ! flock . flock -n "$1/lock" true && ! flock . flock -w 0.05 "$1/lock" true; }
used0=0 used1=0 apps= name=
`+script+`
export NVML_USED0="$used0" NVML_USED1="$used1" NVML_APPS="$(printf "$apps")" NVML_NAME="$(printf "$name")"
LD_LIBRARY_PATH=`+os.Getenv(binVar)+` exec `+installed(realSMI)+` "$@"`)
}

func (b *box) queries() int { return strings.Count(b.read(os.Getenv("HOME")+"/smi.log"), "\n") }

// hold starts a holder in a folder of its own, and returns its PID.
func (b *box) hold(name, how string, nodes ...string) int {
	b.in(name).start(append([]string{"actor", "hold", how}, nodes...)...)
	return b.in(name).pid("ready")
}

func (b *box) gpus() report.GPUList {
	b.Helper()
	return decode[report.GPUList](b.quench("gpu", "--json").exits(0))
}

func holderOf(b *box, g report.GPURow, pid int) report.HolderRow {
	b.Helper()
	i := slices.IndexFunc(g.Holders, func(h report.HolderRow) bool { return h.PID == pid })
	if i < 0 {
		b.Fatalf("pid %d is not among the holders of %+v", pid, g)
	}
	return g.Holders[i]
}

func TestGPUShowsWhatNvidiaSmiHides(t *testing.T) {
	asBoth(t, func(b *box) {
		b.smi("")
		run := b.in("run")
		run.supervise("train", "actor", "hold", "open", "nvidia0", "nvidia1")
		trainer, mapper, defunct := run.pid("ready"), b.hold("mapper", "map", "nvidia1"), b.hold("defunct", "defunct", "nvidia1")
		parent := b.hold("parent", "bequeath", "nvidia1")
		heir := b.in("parent").pid("heir")
		b.write("bin/nvidia-persistenced", b.read(os.Getenv(binVar)+"/actor"))
		b.in("daemon").start("nvidia-persistenced", "hold", "open", "nvidia0")
		daemon, stranger := b.in("daemon").pid("ready"), b.start("sleep", "1000").pid
		b.until("the parent to exit", func() bool { return state(parent) == "" && state(defunct) == "Z" })
		b.killKeepers("train")
		// A query that the supervisor had begun outlives it, and must not be counted below.
		b.untilNoQuench()
		b.until("its queries to end", func() bool { return b.run("pgrep", "-f", "nvidia-smi").code == 1 })
		b.smi(fmt.Sprintf(`used0=1700 used1=3000 apps='GPU-aaaa, %d, 1000\nGPU-aaaa, %d, 700\nGPU-bbbb, %d, 3000\n'`, trainer, stranger, parent))

		before := b.queries()
		list := b.gpus()
		equal(b, "queries", b.queries()-before, round)
		first, second := list.GPUs[0], list.GPUs[1]
		h := holderOf(b, first, trainer)
		equal(b, "the trainer", fmt.Sprint(h.Proven, *h.Bytes, h.Leftover, job.RunID(*h.Job).Name()), fmt.Sprint(true, 1000*mib, true, "train"))
		equal(b, "the daemon", holderOf(b, first, daemon).System, true)
		equal(b, "holders, without the PID that only the driver names", len(first.Holders), 2)
		equal(b, "unexplained", fmt.Sprint(*first.Unexplained, *second.Unexplained), fmt.Sprint(700*mib, 3000*mib))
		for _, pid := range []int{trainer, mapper, defunct, heir} {
			if h := holderOf(b, second, pid); h.Proven || h.Bytes != nil {
				b.Errorf("an open node proves nothing: %+v", h)
			}
		}
		b.quench("gpu").says("is an orphan", "only open").omits("GPU-aaaa").omits("EVIDENCE")
		b.quench("gpu", "-v").says("another container", "dead parent", "maps /dev/nvidia1", "defunct", "LEFTOVER",
			"quench cancel train@", "quench cancel --pid "+strconv.Itoa(heir)).omits("--pid " + strconv.Itoa(daemon) + "\n")
		b.quench("ls").says("1000 MiB", "pid:"+strconv.Itoa(mapper), "1?").omits("persistenced")
		b.quench("show", "train").says("0 (1000 MiB)", "nvidia0, nvidia1")
	}, twoGPUs()...)
}

func TestEveryStopVerifiesTheGPU(t *testing.T) {
	const listed = `used0=4100 apps="GPU-aaaa, $(cat job/ready), 4000\n"`
	const late = `{ lives job || [ "$(wc -l < smi.log)" -lt 10 ]; }`
	t.Parallel()
	for name, c := range map[string]struct {
		script  string
		now     bool
		outcome job.Outcome
		freed   int64 // -1 is null
		says    string
	}{
		"releases":                   {script: "used0=100; lives job && " + listed, outcome: job.Gone, freed: 4000},
		"releases-late":              {script: "used0=100; " + late + " && " + listed, outcome: job.Gone, freed: 4000},
		"unlisted-and-then-released": {script: "used0=100; " + late + " && used0=4100; lives job && " + listed, outcome: job.Gone, freed: 4000},
		"late-with-now":              {script: late + " && " + listed, now: true, outcome: job.Gone, freed: 4000},
		"now-on-an-idle-mig-card":    {script: "used0=87; lives job && " + listed, now: true, outcome: job.Gone, freed: -1},
		"beside-another-container":   {script: "used0=9000 used1=9000; lives job && " + listed + " && used0=13000", outcome: job.Gone, freed: 4000},
		"never-releases":             {script: listed, outcome: job.GPUHeld, freed: -1, says: "quench recover --gpu 0"},
		"leaves-the-list-only":       {script: "used0=4100; lives job && " + listed, outcome: job.GPUHeld, freed: -1, says: "4000 MiB"},
		"graphics":                   {script: `lives job && used0=4000 apps="GPU-aaaa, $(cat job/ready), 4000, G\n"`, outcome: job.Gone, freed: 4000},
		"one-gpu-of-two":             {script: `p=$(cat job/ready) used1=700; lives job && used0=4000 apps="GPU-aaaa, $p, 4000\nGPU-bbbb, $p, 700\n"`, outcome: job.GPUHeld, freed: 4000, says: "--gpu 1"},
		"slow-driver":                {script: "sleep 1; used0=100; lives job && " + listed, outcome: job.Gone, freed: 4000},
		"hangs":                      {script: "exec sleep 1000", outcome: job.Unverified, freed: -1, says: "did not answer"},
		"fails":                      {script: "lives job && " + listed + " || { echo Failed to initialize NVML; exit 18; }", outcome: job.Unverified, freed: -1, says: "NVML"},
		"answers-nothing":            {script: "exit 0", outcome: job.Unverified, freed: -1, says: "listed no GPU"},
		"brackets":                   {script: `used0='[N/A]' apps='GPU-aaaa, [N/A], [N/A]\n'`, outcome: job.Unverified, freed: -1, says: "cannot list"},
		"gpu-lost":                   {script: "lives job && " + listed + " || used0='[GPU is lost]'", outcome: job.Unverified, freed: -1, says: "GPU is lost"},
		"unified-memory":             {script: "lives job && " + listed + "; used0='[N/A]'", outcome: job.Gone, freed: 4000},
		"host-pids":                  {script: "used0=1000; " + late + ` && used0=5000 apps='GPU-aaaa, 31999, 4000\n'`, outcome: job.Gone, freed: 4000},
		"host-pid-shrinks":           {script: `used0=3900; lives job && used0=4000; apps="GPU-aaaa, 31999, $used0\n"`, outcome: job.Unverified, freed: 100},
		"host-pid-stays-on-another":  {script: `used1=80 apps='GPU-bbbb, 31999, 80\n'; lives job && used0=4000 apps="${apps}GPU-aaaa, 31999, 4000\n"`, outcome: job.GPUHeld, freed: 4000},
		"other-host-pid-stays":       {script: `used1=80 apps='GPU-bbbb, 31998, 80\n'; lives job && used0=4000 apps="${apps}GPU-aaaa, 31999, 4000\n"`, outcome: job.Unverified, freed: 4000},
		"empty-table":                {script: "used0=100; " + late + " && used0=4100", outcome: job.Gone, freed: 4000},
		"empty-table-stays":          {script: "used0=5000", outcome: job.Unverified, freed: -1, says: "5000 MiB"},
		"empty-table-now":            {script: "used0=5000", now: true, outcome: job.Unverified, freed: -1, says: "no reading before"},
		"opened-but-not-used":        {script: "used0=87", outcome: job.Gone},
		"another-gpu-is-lost": {script: `case $* in *"-i 0"*) ;; *) echo "Unable to determine the device handle for GPU0000:0F:00.0: Unknown Error"; exit 15 ;; esac
used0=100; lives job && ` + listed, outcome: job.Gone, freed: 4000},
	} {
		t.Run(name, func(t *testing.T) {
			asUser(t, func(b *box) {
				b.smi(c.script)
				// Being deaf, it outlasts a reading that a busy machine delays.
				args := []string{"cancel", "--json", "--grace", "2s", "--timeout", "1s", "--pid", strconv.Itoa(b.hold("job", "deaf", "nvidia0", "nvidia1"))}
				if c.outcome == job.Gone {
					args = append(args, "--timeout", "50s")
				}
				if c.now {
					args = append(args, "--now")
				}
				r := b.quench(args...).says(c.says)
				receipt := r.receipt(c.outcome)
				equal(b, "exit 0", r.code == 0, c.outcome == job.Gone)
				b.in("job").wantGone()
				if receipt.GPUFreed == nil {
					receipt.GPUFreed = new(-mib)
				}
				equal(b, "freed", *receipt.GPUFreed, c.freed*mib)
			}, twoGPUs()...)
		})
	}
}

func TestAJobThatHeldNoDeviceNeverRunsNvidiaSmi(t *testing.T) {
	asUser(t, func(b *box) {
		b.smi("")
		b.hold("other", "open", "nvidia0")
		b.quench("run", "--time-limit", "1s", "actor", "launch", "setsid").exits(124)
		equal(b, "queries", b.queries(), 0)
	}, twoGPUs()...)
}

func TestAHostWithNoGPUIsNoError(t *testing.T) {
	asUser(t, func(b *box) {
		b.program("nvidia-smi", "echo NVIDIA-SMI has failed; exit 9")
		equal(b, "devices", len(b.gpus().GPUs), 0)
		b.quench("run", "--wait-gpu", "true").exits(0)
		b.quench("cancel", "--gpu", "0", "--yes").exits(2).says("no GPU")
	}, "unrelated")
}

func TestAHeldGPUFailsARunAndIsCheckedAgainByTheNextCancel(t *testing.T) {
	asUser(t, func(b *box) {
		b.smi(`[ -e ready ] && [ ! -e released ] && used0=4000 apps="GPU-aaaa, $(cat ready), 4000\n"`)
		// The main process takes its devices with it; the supervisor must have seen them.
		run := b.supervise("t", "--timeout", "1s", "sh", "-c", "exec 9</dev/nvidia0; echo $$ > ready; until [ -e quit ]; do sleep 0.02; done")
		b.until("a sample", func() bool { return strings.Contains(b.sh("cat state/*/*.json").out, `"shares"`) })
		b.write("quit", "")
		run.wait().exits(125).says("gpu-held")
		equal(b, "teardown", b.read("teardown"), "t exited 0\n")
		b.quench("cancel", "t").exits(1).says("gpu-held")
		b.write("released", "")
		b.quench("cancel", "t").exits(0).says("3.9 GiB")
	}, twoGPUs()...)
}

func TestASparedDaemonOnTheGPUMakesItHeld(t *testing.T) {
	asUser(t, func(b *box) {
		b.smi("")
		b.write("bin/sccache", b.read(os.Getenv(binVar)+"/actor"))
		b.supervise("t", "sh", "-c", "sccache hold open nvidia0; :")
		b.pid("ready")
		b.quench("cancel", "t").exits(1).says("gpu-held", "was spared")
	}, twoGPUs()...)
}

func TestCancelByGPUTakesOnlyMyProvenJobs(t *testing.T) {
	asRoot(t, func(b *box) {
		b.smi("")
		mine, opener := b.in("mine"), b.hold("opener", "open", "nvidia0", "nvidia1")
		mine.supervise("train", "actor", "hold", "open", "nvidia0", "nvidia1")
		b.in("theirs").start(asNobody("actor", "hold", "open", "nvidia0")...)
		theirs, stranger := b.in("theirs").pid("ready"), b.start("sleep", "1000")
		b.smi(fmt.Sprintf(`apps='GPU-bbbb, %d, 10\nGPU-aaaa, %d, 10\nGPU-aaaa, %d, 10\n'; lives mine && apps="${apps}GPU-aaaa, %d, 10\n"`, opener, theirs, stranger.pid, mine.pid("ready")))
		b.quench("cancel", "--gpu", "0").exits(2).says("would stop")
		b.quench("cancel", "--gpu", "7", "--yes").exits(2).says("1 GPU-bbbb")
		b.quench("cancel", "--gpu", "GPU-aa", "--yes").exits(0).says("belongs to nobody", "does not prove")
		mine.wantGone()
		equal(b, "teardown", mine.read("teardown"), "train cancelled 143\n")
		equal(b, "the others live", alive(opener) && alive(theirs) && stranger.running(), true)

		// A colleague's process is named, though its descriptors cannot be read.
		b.must(os.Chmod(b.path("smi.log"), 0o666))
		seen := decode[report.GPUList](b.with("QUENCH_STATE_DIR=" + b.in("theirs").dir).run(asNobody("quench", "gpu", "--json")...))
		equal(b, "user", holderOf(b, seen.GPUs[1], opener).User, "root")
	}, twoGPUs()...)
}

func TestWaitGPU(t *testing.T) {
	asUser(t, func(b *box) {
		other := b.hold("other", "open", "nvidia0", "nvidia1")
		b.smi(fmt.Sprintf(`lives other && used0=4000 apps='GPU-aaaa, %d, 4000\n'`, other))
		for _, visible := range []string{"1", "GPU-bb", "", "1,x,0"} {
			b.with("CUDA_VISIBLE_DEVICES="+visible).quench("run", "--wait-gpu=0", "true").exits(0)
		}
		b.quench("run", "--wait-gpu", "100ms", "--", "touch", "ran").exits(124).says("held by pid " + strconv.Itoa(other))

		cancelled := b.supervise("t", "--wait-gpu", "--", "touch", "ran")
		b.untilHas(cancelled.err, "waiting")
		b.quench("cancel", "t").exits(0)
		cancelled.wait().exits(143)
		equal(b, "ran", b.exists("ran"), false)
		equal(b, "teardown", b.read("teardown"), "t cancelled 143\n")

		patient := b.start("quench", "run", "--wait-gpu", "--", "touch", "ran")
		b.untilHas(patient.err, "waiting")
		b.must(syscall.Kill(other, syscall.SIGKILL))
		patient.wait().exits(0)
		equal(b, "ran", b.exists("ran"), true)
	}, twoGPUs()...)
}

func TestAnMPSClientIsDetachedFirst(t *testing.T) {
	asUser(t, func(b *box) {
		b.smi("")
		neighbour := b.hold("neighbour", "open", "nvidia0")
		client := b.with("CUDA_MPS_PIPE_DIRECTORY=/pipes").hold("client", "open", "nvidia0")
		b.program("nvidia-cuda-mps-control", fmt.Sprintf(`read -r command
[ "$CUDA_MPS_PIPE_DIRECTORY" = /pipes ] || exit 1
case $command in
get_server_list) echo 9000 ;;
"get_client_list 9000") printf '%d\n%d\n' ;;
*) kill -0 %[2]d && echo "$command" >> "$HOME/mps.log"; echo 0 ;;
esac`, neighbour, client))
		b.quench("cancel", "--now", "--pid", strconv.Itoa(client)).exits(0)
		equal(b, "commands", b.read("mps.log"), fmt.Sprintf("terminate_client 9000 %d\n", client))
	}, twoGPUs()...)
}

func TestAcceleratorsKnownByTheirNodes(t *testing.T) {
	asUser(t, func(b *box) {
		pid := b.hold("job", "open", "neuron1")
		list := b.gpus()
		equal(b, "devices", fmt.Sprint(len(list.GPUs), list.GPUs[0].Vendor, list.GPUs[3].Vendor), "4tpugaudi")
		equal(b, "proven", holderOf(b, list.GPUs[2], pid).Proven, true)
		equal(b, "freed", b.quench("cancel", "--gpu", "neuron1", "--yes", "--json").exits(0).receipt(job.Gone).GPUFreed, nil)
		b.in("job").wantGone()
	}, "accel0", "neuron0", "neuron1", "hl0", "vfio/3")
}

func TestAnAMDGPU(t *testing.T) {
	asRoot(t, func(b *box) {
		b.must(syscall.Mount("tmpfs", "/sys/class", "tmpfs", 0, ""))
		pid := b.hold("job", "deaf", "kfd", "dri/renderD128")
		client := "/sys/class/kfd/kfd/proc/" + strconv.Itoa(pid)
		for path, text := range map[string]string{
			"/sys/class/drm/renderD128/device/uevent":             "DRIVER=amdgpu\nPCI_SLOT_NAME=0000:0a:00.0\n",
			"/sys/class/drm/renderD128/device/mem_info_vram_used": "2147483648\n",
			"/sys/class/kfd/kfd/topology/nodes/1/gpu_id":          "77\n",
			"/sys/class/kfd/kfd/topology/nodes/1/properties":      "simd_count 80\ndrm_render_minor 128\n",
			client + "/vram_77":                                   "2147483648\n",
		} {
			b.write(path, text)
		}
		equal(b, "memory", *holderOf(b, b.gpus().GPUs[0], pid).Bytes, 2048*mib)
		cancel := b.start("quench", "cancel", "--grace", "1s", "--pid", strconv.Itoa(pid))
		b.until("the process to go", func() bool { return !alive(pid) })
		equal(b, "still verifying", cancel.running(), true)
		b.must(os.RemoveAll(client))
		b.write("/sys/class/drm/renderD128/device/mem_info_vram_used", "0\n")
		cancel.wait().exits(0).says("2.0 GiB")
	}, "kfd", "dri/renderD128")
}

func TestCancelByGPUDoesNotClimbToAnUnprovenParent(t *testing.T) {
	asUser(t, func(b *box) {
		first, second := b.in("first"), b.in("second")
		server := b.start("sh", "-c", "exec 9</dev/nvidia0; for k in first second; do (cd $k; exec actor hold open nvidia0 nvidia1) & done; wait")
		b.smi(fmt.Sprintf(`apps='GPU-bbbb, %d, 10\n'; lives first && apps="${apps}GPU-aaaa, %d, 10\n"`, second.pid("ready"), first.pid("ready")))
		b.quench("cancel", "--gpu", "0", "--yes").exits(0)
		first.wantGone()
		second.wantAlive()
		equal(b, "the parent lives", server.running(), true)
	}, twoGPUs()...)
}

func TestAJobThatHidesItsDescriptorsIsUnverifiedWithoutTheDriver(t *testing.T) {
	asUser(t, func(b *box) {
		b.smi("exit 9")
		launcher := b.start("actor", "launch", "non-dumpable")
		b.pid("ready")
		b.quench("cancel", "--json", "--pid", strconv.Itoa(launcher.pid)).exits(1).receipt(job.Unverified)
	}, twoGPUs()...)
}

func TestOnesOwnProcessOfAnotherGroupHidesItsDescriptorsToo(t *testing.T) {
	asRoot(t, func(b *box) {
		b.start("setpriv", "--reuid=nobody", "--regid=0", "--clear-groups", "sleep", "1001")
		pid, user := strconv.Itoa(b.await("sleep 1001")), b.ordinary()
		b.smi("used0=9000 apps='GPU-aaaa, " + pid + ", 9000, C'")
		user.quench("cancel", "--yes", "--gpu", "0").exits(1).says("quench cancel pid:" + pid)
		b.smi("exit 9")
		user.quench("cancel", "--json", "--pid", pid).exits(1).receipt(job.Unverified)
	}, twoGPUs()...)
}

func TestADriversPIDThatHoldsAnotherGPUIsAStranger(t *testing.T) {
	asUser(t, func(b *box) {
		b.smi(fmt.Sprintf(`used0=4000 apps='GPU-aaaa, %d, 4000\n'`, b.hold("job", "open", "nvidiactl", "nvidia1")))
		b.quench("cancel", "--gpu", "0", "--yes")
		b.in("job").wantAlive()
	}, twoGPUs()...)
}

func TestMemoryThatTheDriverHasStoppedListingIsNotTakenForFreed(t *testing.T) {
	asUser(t, func(b *box) {
		b.smi(`used0=4000; [ -e quit ] || apps="GPU-aaaa, $(cat ready), 4000\n"`)
		// Being deaf, it outlasts a reading that a busy machine delays.
		b.supervise("t", "--grace", "2s", "--timeout", "1s", "actor", "hold", "deaf", "nvidia0")
		b.until("a sample", func() bool { return strings.Contains(b.sh("cat state/*/*.json").out, `"shares"`) })
		b.write("quit", "")
		b.quench("cancel", "t").exits(1).says("4000 MiB")
	}, twoGPUs()...)
}

func TestARunThatEndsWithTheDriverHungIsUnverifiedAndLeavesNoQuery(t *testing.T) {
	asUser(t, func(b *box) {
		b.smi("echo $$ >> queries; exec sleep 1000")
		b.with("QUENCH_DRIVER_TIMEOUT=1h").quench("run", "--timeout", "1s", "sh", "-c", "exec 9</dev/nvidia0; until [ -e queries ]; do sleep 0.02; done").exits(0).says("unverified")
		for _, query := range strings.Fields(b.read("queries")) {
			pid, _ := strconv.Atoi(query)
			b.until("the query to end", func() bool { return !alive(pid) })
		}
	}, twoGPUs()...)
}

func TestASparedCallerOnTheGPUMakesItHeld(t *testing.T) {
	asUser(t, func(b *box) {
		b.smi("")
		b.with("RUN_ID=7").sh("exec 9</dev/nvidia0; quench cancel --env RUN_ID=7 --yes 9<&-; exit $?").exits(1).says("gpu-held")
	}, twoGPUs()...)
}

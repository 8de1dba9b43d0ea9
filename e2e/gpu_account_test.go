//go:build linux

package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/quench-run/quench/internal/job"
)

// holdAs is hold, by a program of this name.
func (b *box) holdAs(program string, nodes ...string) int {
	b.write("bin/"+program, b.read(os.Getenv(binVar)+"/actor"))
	b.in(program).start(append([]string{program, "hold", "open"}, nodes...)...)
	return b.in(program).pid("ready")
}

func TestADesktopIsNoJobAndASimulatorOnItIs(t *testing.T) {
	asUser(t, func(b *box) {
		shell, editor := b.holdAs("gnome-shell", "nvidia0"), b.holdAs("editor", "nvidia0")
		simulator := b.hold("simulator", "open", "nvidia0", "nvidia1")
		b.smi(fmt.Sprintf(`used0=596 apps='GPU-aaaa, %d, 176, G\nGPU-aaaa, %d, 120, G\n'
lives simulator && used0=9596 used1=6 apps="${apps}GPU-aaaa, %d, 9000, G\nGPU-bbbb, %[3]d, 6, G\n"`, shell, editor, simulator))
		gpu := b.gpus().GPUs[0]
		equal(b, "the account", fmt.Sprint(*gpu.Idle/mib, gpu.Explained/mib, *gpu.Unexplained), "300 9296 0")
		b.quench("gpu").says("300 MiB idle", "desktop").omits("--pid " + strconv.Itoa(editor) + "\n")
		equal(b, "jobs", len(b.jobs()), 1)
		b.quench("run", "--wait-gpu=0", "true").exits(124)
		b.with("CUDA_VISIBLE_DEVICES=1").quench("run", "--wait-gpu=0", "true").exits(0)
		b.quench("cancel", "--gpu", "1", "--yes").exits(0).says("does not prove")
		b.in("simulator").wantAlive()

		b.quench("cancel", "--gpu", "0", "--yes").exits(0).says("8.8 GiB")
		b.in("simulator").wantGone()
		b.in("editor").wantAlive()
		b.quench("run", "--wait-gpu=0", "sh", "-c", "exec 9</dev/nvidia0; until grep -qs baselines state/*/*.json; do sleep 0.02; done").exits(0).omits("quench:")
		b.quench("recover", "--gpu", "0").exits(0).says("back")
		b.quench("doctor").exits(0)
	}, twoGPUs()...)
}

func TestNoDaemonExcusesALeak(t *testing.T) {
	asUser(t, func(b *box) {
		b.holdAs("nvidia-persistenced", "nvidia0")
		b.smi(fmt.Sprintf(`used0=30200 apps='GPU-aaaa, %d, 200, G\n'`, b.holdAs("editor", "nvidia0")))
		b.holdAs("gnome-shell", "nvidia0")
		b.quench("run", "--wait-gpu=0", "true").exits(124).says("no visible process")
		b.quench("doctor").exits(1).says("30000 MiB unexplained")
		b.quench("recover", "--gpu", "0").says("nvidia-smi -r", "would be refused")
	}, twoGPUs()...)
}

func TestANameCannotPutAnotherProcessOnAGPU(t *testing.T) {
	asUser(t, func(b *box) {
		forger, victim := b.hold("forger", "open", "nvidia1"), b.hold("victim", "open", "nvidia0", "nvidia1")
		b.smi(fmt.Sprintf(`used1=200 apps='GPU-bbbb, %d, 100\nGPU-bbbb, %d, 100\n'
name='x\nGPU 00000000:07:00.0\n  Process ID : %[2]d\n  Type : G\n  Used GPU Memory : 900 MiB'`, forger, victim))
		b.quench("cancel", "--gpu", "0", "--yes")
		b.in("victim").wantAlive()
	}, twoGPUs()...)
}

func TestMemoryThatANeighbourInheritsIsNotFreed(t *testing.T) {
	asUser(t, func(b *box) {
		server, client := b.hold("server", "open", "nvidia0"), b.hold("client", "deaf", "nvidia0")
		b.smi(fmt.Sprintf(`used0=9500 apps='GPU-aaaa, %d, 9500\n'; lives client && apps='GPU-aaaa, %[1]d, 500\nGPU-aaaa, %d, 9000\n'`, server, client))
		cancel := b.quench("cancel", "--json", "--grace", "2s", "--pid", strconv.Itoa(client)).exits(0)
		equal(b, "freed", *cancel.says(fmt.Sprintf("pid %d (actor) has grown by 9000 MiB", server)).receipt(job.Gone).GPUFreed, 0)
		equal(b, "queries", b.queries(), 2*round)
	}, twoGPUs()...)
}

func TestJobsThatShareMemoryFreeItOnce(t *testing.T) {
	asUser(t, func(b *box) {
		b.smi(`{ lives first || lives second; } && used0=9000 apps='GPU-aaaa, 31999, 9000\n'`)
		first, second := b.hold("first", "deaf", "nvidia0"), b.hold("second", "deaf", "nvidia0")
		cancel := b.quench("cancel", "--json", "--grace", "2s", "--pid", strconv.Itoa(first), "--pid", strconv.Itoa(second))
		equal(b, "freed", *cancel.exits(0).receipt(job.Gone).GPUFreed, 9000*mib)
	}, twoGPUs()...)
}

// The holder lives until a sample has shown it. With no sample before the next that is due, it gives up unseen.
func TestAShortUseLateInARunIsVerified(t *testing.T) {
	asUser(t, func(b *box) {
		b.smi(`[ -s pid ] && used0=4000 apps="GPU-aaaa, $(cat pid), 4000\n"`)
		const use = `echo $$ > pid; exec 9</dev/nvidia0; until grep -qs shares state/*/*.json; do sleep 0.02; done`
		b.write("job", "sleep 16.5; test ! -e smi.log && timeout 14 sh -c '"+use+"'")
		b.quench("run", "--timeout", "1s", "sh", "job").exits(125).says("gpu-held")
	}, twoGPUs()...)
}

func TestAnMPSServerThatServesOthersIsNoAlarm(t *testing.T) {
	asUser(t, func(b *box) {
		b.write("bin/nvidia-cuda-mps-server", b.read(os.Getenv(binVar)+"/actor"))
		b.smi(`[ -e server/ready ] && used0=30 apps="GPU-aaaa, $(cat server/ready), 30\n"`)
		server, first, second := b.in("server"), b.in("first"), b.in("second")
		b.supervise("t", "sh", "-c", "(cd server; exec nvidia-cuda-mps-server hold open nvidia0) & "+
			"for d in first second; do (cd $d; exec actor hold open nvidia0) & done; wait")
		b.program("nvidia-cuda-mps-control", fmt.Sprintf(`read -r verb _ client
case $verb in get_server_list) echo %d ;; get_client_list) printf '%d\n%d\n' ;; *) echo $client >> "$HOME/mps.log"; echo 201 ;; esac`,
			server.pid("ready"), first.pid("ready"), second.pid("ready")))
		b.quench("cancel", "t").exits(0).says("spared").omits("--pid")
		server.wantAlive()
		equal(b, "clients that were detached, though each failed", len(strings.Fields(b.read("mps.log"))), 2)
	}, twoGPUs()...)
}

func TestAMissingToolIsNoReasonToReset(t *testing.T) {
	if installed("nvidia-smi") != "" {
		t.Skip("this machine has an nvidia-smi where quench would find it")
	}
	asRoot(t, func(b *box) {
		b.must(syscall.Mount("tmpfs", "/usr/local/bin", "tmpfs", 0, ""))
		withoutPath := func(args ...string) result {
			return b.run(append([]string{"env", "PATH=", os.Getenv(binVar) + "/quench"}, args...)...)
		}
		for _, args := range [][]string{{"doctor"}, {"gpu"}, {"recover", "--gpu", "0"}} {
			withoutPath(args...).exits(1).says("not on PATH").omits("quench recover").omits("-r -i")
		}
		b.smi("used1=9000")
		b.write("/usr/local/bin/nvidia-smi", b.read("bin/nvidia-smi"))
		withoutPath("gpu", "-v").exits(0).says("GPU-bbbb")
		withoutPath("recover", "--gpu", "1").says("/usr/local/bin/nvidia-smi -r -i GPU-bbbb")
	}, twoGPUs()...)
}

func TestAJobThatItsOwnerEndsFirstIsStillVerified(t *testing.T) {
	asUser(t, func(b *box) {
		pid := b.with("SLURM_JOB_ID=7", "SLURMD_NODENAME=box").hold("job", "open", "nvidia0")
		b.smi(fmt.Sprintf(`used0=4000 apps='GPU-aaaa, %d, 4000\n'`, pid))
		b.program("squeue", "exit 0")
		b.program("scancel", fmt.Sprintf("kill -9 %d; flock job/lock true", pid))
		b.quench("cancel", "--timeout", "1s", "slurm:7").exits(1).says("gpu-held")
	}, twoGPUs()...)
}

// cards gives the sandbox two cards of this driver in sysfs, each with these files.
func (b *box) cards(driver string, files map[string]string) {
	b.must(syscall.Mount("tmpfs", "/sys/class", "tmpfs", 0, ""))
	for n := range 2 {
		dir := fmt.Sprint("/sys/class/drm/renderD", 128+n, "/")
		b.write(dir+"device/uevent", fmt.Sprintf("DRIVER=%s\nPCI_SLOT_NAME=0000:0%d:00.0\n", driver, n+1))
		for name, text := range files {
			b.write(dir+name, text)
		}
	}
}

func twoCards() []string { return []string{"kfd", "dri/renderD128", "dri/renderD129"} }

func TestAnAMDHive(t *testing.T) {
	asRoot(t, func(b *box) {
		b.cards("amdgpu", map[string]string{"device/mem_info_vram_used": fmt.Sprint(283 * mib)})
		for n := range 2 {
			dir := fmt.Sprint("/sys/class/kfd/kfd/topology/nodes/", n)
			b.write(dir+"/gpu_id", fmt.Sprint(100+n))
			b.write(dir+"/properties", fmt.Sprintf("simd_count 80\ndrm_render_minor %d\nhive_id 77\n", 128+n))
		}
		b.quench("run", "--wait-gpu=0", "true").exits(0)
		b.quench("recover", "--gpu", "0").exits(0).says("back")

		pid := b.hold("job", "open", twoCards()...)
		b.write(fmt.Sprintf("/sys/class/kfd/kfd/proc/%d/vram_100", pid), "12288")
		b.write(fmt.Sprintf("/sys/class/kfd/kfd/proc/%d/vram_101", pid), fmt.Sprint(9000*mib))
		b.write("/sys/class/drm/renderD129/device/mem_info_vram_used", fmt.Sprint(9283*mib))
		b.quench("cancel", "--gpu", "0", "--yes").exits(0)
		b.in("job").wantAlive()

		b.must(syscall.Kill(pid, syscall.SIGKILL))
		b.must(os.RemoveAll("/sys/class/kfd/kfd/proc"))
		neighbour := b.hold("neighbour", "open", "dri/renderD129")
		b.write("/sys/class/drm/renderD128/device/mem_info_vram_used", fmt.Sprint(9000*mib))
		b.quench("recover", "--gpu", "0").says("would be refused", job.PIDJob(neighbour))
	}, twoCards()...)
}

func TestIntelGPUs(t *testing.T) {
	asRoot(t, func(b *box) {
		pid := b.hold("job", "open", "dri/renderD128")
		b.cards("i915", nil)
		b.quench("run", "--wait-gpu=0", "true").exits(124).says("held by")

		b.cards("i915", map[string]string{"lmem_total_bytes": fmt.Sprint(128 << 30), "lmem_avail_bytes": fmt.Sprint(128 << 30)})
		b.quench("run", "--wait-gpu=0", "true").exits(0)
		const card = "/sys/class/drm/renderD128/"
		b.write(card+"lmem_avail_bytes", fmt.Sprint(8<<30))
		b.write(card+"clients/5/pid", strconv.Itoa(pid))
		b.write(card+"clients/5/total_device_memory_buffer_objects/created_bytes", fmt.Sprint(120<<30))
		b.with("ZE_AFFINITY_MASK=1").quench("run", "--wait-gpu=0", "true").exits(124)
		b.with("ZE_AFFINITY_MASK=2").quench("run", "--wait-gpu=0", "true").exits(0)
		b.quench("cancel", "--gpu", "0", "--yes", "--timeout", "1s").exits(1).says("gpu-held")
		b.in("job").wantGone()
	}, twoCards()...)
}

func TestTheHardwareCheckPassesOnAStandIn(t *testing.T) {
	need(t, "gcc", "python3", realSMI)
	bin := os.Getenv(binVar)
	if os.Getenv(insideVar) == "" {
		for _, build := range []*exec.Cmd{
			exec.Command("go", "test", "-c", "-vet=off", "-tags", "hardware", "-o", bin+"/hardware.test", "./hardware"),
			exec.Command("gcc", "-shared", "-fPIC", "-o", bin+"/libcuda.so.1", "testdata/cuda.c"),
		} {
			build.Env = append(os.Environ(), "CGO_ENABLED=0")
			if out, err := build.CombinedOutput(); err != nil {
				t.Fatalf("%v\n%s", err, out)
			}
		}
	}
	asUser(t, func(b *box) {
		b.in("cuda")
		b.smi(`for d in cuda/*; do
	flock . flock -n $d/lock true || used0=$((used0 + $(cat $d/size))) apps="${apps}GPU-aaaa, ${d#*/}, $(cat $d/size)\n"
done`)
		b.with("LD_LIBRARY_PATH="+bin).run("hardware.test", "-test.v").exits(0).says("--- PASS: TestHardware/memory_shared_by_IPC")
	}, twoGPUs()...)
}

func TestATerminalThatDrawsOnAGPUIsNoJob(t *testing.T) {
	asUser(t, func(b *box) {
		terminal := b.start("sh", "-c", `exec 9</dev/nvidia0; mkfifo keys; sh <>keys 9<&- & echo $! > shell; exec sleep 1000`)
		b.until("the shell", func() bool { return b.read(fmt.Sprintf("/proc/%d/cmdline", b.pid("shell"))) == "sh\x00" })
		b.smi(fmt.Sprintf(`used0=60 apps='GPU-aaaa, %d, 60, C+G\n'`, terminal.pid))
		b.quench("cancel", "--gpu", "0", "--yes").exits(0).says("desktop")
		equal(b, "it lives", terminal.running(), true)
		b.quench("run", "--driver-timeout", "20s", "--wait-gpu", "1s", "--", "true").exits(0)
	}, twoGPUs()...)
}

func TestAnEpilogFailsOverALeakThatNoProcessKeeps(t *testing.T) {
	asRoot(t, func(b *box) {
		b.must(syscall.Mount(b.in("bin").dir, "/usr/local/bin", "", syscall.MS_BIND, ""))
		b.program("quench", `exec `+os.Getenv(binVar)+`/quench "$@"`)
		b.program("logger", "cat >/dev/null")
		b.holdAs("nvidia-persistenced", "nvidia0", "nvidia1")
		b.smi("used0=87 used1=30000")
		epilog := os.Getenv(binVar) + "/packaging/slurm/epilog.sh"
		b.with("SLURM_JOB_ID=7", "CUDA_VISIBLE_DEVICES=0").run(epilog).exits(0)
		b.with("SLURM_JOB_ID=7").run(epilog).exits(1).says("GPU 1 has 30000 MiB")
	}, twoGPUs()...)
}

func TestARepeatedCancelStillSaysThatTheGPUIsHeld(t *testing.T) {
	asUser(t, func(b *box) {
		b.smi(`[ -s ready ] && [ ! -e freed ] && used0=4000 apps="GPU-aaaa, $(cat ready), 4000\n"`)
		b.supervise("outer", "--timeout", "1s", "sh", "-c", "quench run -n sw-1 --timeout 1s actor hold open nvidia0; true")
		b.pid("ready")
		for _, selection := range []string{"outer", "outer", "sw-*", "--all"} {
			b.quench("cancel", "--yes", "--timeout", "1s", selection).exits(1).says("gpu-held")
		}
		b.write("freed", "")
		for _, selection := range []string{"outer", "sw-*", "--all"} {
			b.quench("cancel", "--yes", selection).exits(0)
		}
	}, twoGPUs()...)
}

func TestAnOuterRunIsVerifiedOnceItsInnerRunIs(t *testing.T) {
	asUser(t, func(b *box) {
		b.smi(`[ -e broken ] && exit 255; lives . && used0=4000 apps="GPU-aaaa, $(cat ready), 4000\n"`)
		b.supervise("sw-1", "--timeout", "1s", "sh", "-c", "quench run -n inner --timeout 1s actor hold open nvidia0; true")
		b.pid("ready")
		b.write("broken", "")
		for range 2 {
			b.quench("cancel", "--yes", "--timeout", "1s", "sw-*").exits(1).says("unverified")
		}
		b.must(os.Remove(b.path("broken")))
		b.quench("cancel", "sw-1").exits(0)
	}, twoGPUs()...)
}

func TestDoctorWaitsForTheMemoryOfAProgramThatHasJustExited(t *testing.T) {
	asUser(t, func(b *box) {
		b.smi(`[ "$(grep -c . smi.log)" -le ` + strconv.Itoa(2*round) + ` ] && used0=9000 apps='GPU-aaaa, 31999, 9000\n'`)
		b.quench("doctor").exits(0)
		equal(b, "it has looked again", b.queries() > 2*round, true)
	}, twoGPUs()...)
}

func TestCancelByGPUNamesTheRestOfAPipeline(t *testing.T) {
	asUser(t, func(b *box) {
		first, second := b.in("first"), b.in("second")
		b.start("bash", "-c", "set -m; (cd first; exec actor hold open nvidia0) | (cd second; exec actor hold open nvidia0 nvidia1) & wait")
		b.smi(fmt.Sprintf(`lives first && used0=900 used1=900 apps='GPU-aaaa, %d, 900\nGPU-bbbb, %d, 900\n'`,
			first.pid("ready"), second.pid("ready")))
		b.quench("cancel", "--gpu", "0", "--yes").exits(0).says("which uses GPU 1").omits("does not prove")
	}, twoGPUs()...)
}

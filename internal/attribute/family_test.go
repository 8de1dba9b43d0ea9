package attribute

import (
	"fmt"
	"path"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/quench-run/quench/internal/job"
)

// kinOf reads processes, a line each, as "PID PPID PGID SID FLAGS: [KEY=VALUE...] COMMAND". The flags are
// u (uses the GPU), o (has it open), f (forked), p (multiprocessing's pipes), h (ignores HUP), t (suspended),
// b (is another user's), n (is in a container) and N (is its first process).
// A line "ghost PID" is a row of the driver's.
func kinOf(text string) (k Kin, holders []job.Holder) {
	processes := []*job.Process{{ID: job.ID{PID: 1}, PGID: 1, SID: 1, Comm: "init", Args: []string{"init"}}}
	var o job.Occupancy
	for line := range strings.Lines(strings.TrimSpace(text)) {
		head, command, _ := strings.Cut(strings.TrimSpace(line), ": ")
		if number, isGhost := strings.CutPrefix(head, "ghost "); isGhost {
			pid, _ := strconv.Atoi(number)
			o.Clients = append(o.Clients, job.Client{PID: pid})
			continue
		}
		p, flags := &job.Process{State: 'S'}, ""
		_, _ = fmt.Sscan(head, &p.PID, &p.PPID, &p.PGID, &p.SID, &flags)
		has := func(flag string) bool { return strings.Contains(flags, flag) }
		words := strings.Fields(command)
		for ; strings.Contains(words[0], "="); words = words[1:] {
			p.Env += job.Environ(words[0] + "\x00")
		}
		if i := strings.Index(command, " -c "); i > 0 {
			words = []string{words[0], "-c", command[i+4:]}
		}
		p.Args, p.Comm, p.Start, p.Forked, p.PoolWorker = words, path.Base(words[0]), uint64(p.PID), has("f"), has("p")
		p.Cgroups = "0::/system.slice/train.service\n"
		if has("h") {
			p.Ignored = 1 << (syscall.SIGHUP - 1)
		}
		if has("t") {
			p.State = 'T'
		}
		if has("b") {
			p.UID = 2
		}
		if has("n") {
			p.InnerPID = 7
		}
		if has("N") {
			p.InnerPID = 1
		}
		if has("u") || has("o") {
			o.Holders = append(o.Holders, job.Holder{Process: p, Listed: has("u"), Proven: has("u")})
		}
		processes = append(processes, p)
	}
	k = Kin{Snapshot: job.NewSnapshot(processes), Devices: []job.Occupancy{o}}
	k.Identify = func(pid int) (job.ID, job.Liveness) {
		if p := k.Snapshot.Get(pid); p != nil {
			return p.ID, job.Alive
		}
		return job.ID{}, job.Dead
	}
	return k, o.Holders
}

func TestFamilies(t *testing.T) {
	const (
		rank    = "TORCHELASTIC_RUN_ID=none LOCAL_RANK=0 MASTER_PORT=29500 "
		spawned = "python -c from multiprocessing.spawn import spawn_main"
		kernel  = "JPY_PARENT_PID=10 JPY_SESSION_NAME=/w/demo.ipynb python -m ipykernel_launcher"
		ranks   = "11 10 11 11 u: " + rank + "/bin/python -u train.py\n12 10 12 12 u: " + rank + "/bin/python -u train.py\n"
		lost    = "11 1 11 11 u: " + rank + "/bin/python -u train.py\n12 1 12 12 u: " + rank + "/bin/python -u train.py\n"
	)
	// Each family is its roots, its name, "!" for an orphan, and the start of what names its starter.
	for name, c := range map[string]struct{ processes, want string }{
		"torchrun":                   {"10 1 10 5: python /bin/torchrun train.py\n" + ranks, "[10] train.py"},
		"torchrun, seen by another":  {"10 1 10 5 b: python /bin/torchrun x\n11 10 11 11 ub: /bin/python -u train.py", "[10] train.py"},
		"torchrun has died":          {lost, "[11 12] train.py!"},
		"and was started again":      {lost + "20 1 20 5: python /bin/torchrun x\n21 20 21 21 u: " + rank + "/bin/python -u train.py", "[11 12] train.py!, [20] train.py"},
		"two users' ranks":           {strings.Replace(lost, "12 u", "12 ub", 1), "[11] train.py!, [12] train.py!"},
		"a suspended rank":           {"11 1 11 11 ut: " + rank + "/bin/python -u train.py", "[11] train.py"},
		"a rank's nohup job":         {"13 1 11 11 uh: " + rank + "/bin/python -u eval.py", "[13] eval.py"},
		"a rank's setsid job":        {"13 1 13 13 u: " + rank + "python eval.py", "[13] eval.py"},
		"the same, just like a rank": {"10 1 10 5: python /bin/torchrun x\n" + ranks + "13 1 13 13 u: " + rank + "/bin/python -u eval.py", "[10] train.py, [13] eval.py"},
		"under an unknown launcher": {"10 1 10 5: python /bin/tune x\n" + ranks + "13 1 11 11 u: " + rank + "/bin/python -u eval.py",
			"[11] train.py its parent, pid 10, [12] train.py its parent, pid 10, [13] eval.py"},
		"a rank's tmux window": {"13 1 13 13: " + rank + "sshd\n14 13 14 14 u: " + rank + "/bin/python -u eval.py", "[14] eval.py"},
		"a rank by hand":       {"5 1 5 5: -bash\n11 5 11 5 u: " + rank + "/bin/python -u train.py", "[11] train.py"},
		"DeepSpeed": {"9 1 9 5: python /bin/deepspeed x\n10 9 9 5: /bin/python -u -m deepspeed.launcher.launch\n" +
			"11 10 9 5 u: CROSS_RANK=0 LOCAL_RANK=0 /bin/python -u train.py", "[9] train.py"},
		"DeepSpeed has died, under nohup": {"11 1 9 5 uh: CROSS_RANK=0 LOCAL_RANK=0 /bin/python -u train.py --local_rank=0", "[11] train.py!"},
		"accelerate":                      {"10 1 10 5: python /bin/accelerate launch x\n11 10 10 5 u: python train.py", "[10] train.py"},
		"mpirun, through a script":        {"10 1 10 5: mpirun x\n11 10 11 5: bash wrap.sh\n12 11 11 5 u: ./solver", "[10] solver"},
		"vLLM":                            {"10 1 10 5: python /bin/vllm serve org/model\n11 10 10 5 u: VLLM::EngineCore\n12 11 10 5 u: VLLM::Worker", "[10] org/model"},
		"vLLM has died":                   {"11 1 10 5 h: VLLM::EngineCore\n12 11 10 5 uh: VLLM::Worker", "[11] VLLM::Worker!"},
		"SGLang":                          {"10 1 10 5: python -m sglang.launch_server --model-path m\n11 10 10 5 u: sglang::scheduler", "[10] m"},
		"joblib's parent has died":        {"11 1 10 5 u: python -m joblib.externals.loky.backend.popen_loky_posix", "[11] joblib.externals.loky.backend.popen_loky_posix!"},
		"Lightning":                       {"10 1 10 5: python fit.py\n11 10 10 5 u: LOCAL_RANK=1 NODE_RANK=0 WORLD_SIZE=2 MASTER_PORT=1 /bin/python /w/fit.py", "[10] fit.py"},
		"its evaluation":                  {"10 1 10 5: python fit.py\n11 10 10 5 u: LOCAL_RANK=0 NODE_RANK=0 WORLD_SIZE=2 MASTER_PORT=1 /bin/python fit.py validate", "[11] fit.py its parent, pid 10"},
		"accelerate's settings by hand":   {"11 1 10 5 u: ACCELERATE_DYNAMO_BACKEND=a ACCELERATE_DYNAMO_MODE=b python train.py", "[11] train.py"},
		"what a rank's worker sends off":  {"10 1 10 5: python /bin/torchrun x\n" + ranks + "13 11 11 11: " + rank + spawned + "\n14 13 14 14 u: " + rank + "python eval.py", "[10] train.py, [14] eval.py its parent, pid 13"},
		"a mention of a title":            {"11 1 10 5 u: python plot.py VLLM::EngineCore", "[11] plot.py"},
		"spawned workers":                 {"10 1 10 5: python train.py\n11 10 10 5 u: " + spawned + "\n12 10 10 5 u: " + spawned, "[10] train.py"},
		"their parent has died":           {"11 1 10 5 u: " + spawned + "\n12 1 10 5 u: " + spawned, "[11 12] python!"},
		"forked workers":                  {"10 1 10 5: python train.py\n11 10 10 5 ufp: python train.py", "[10] train.py"},
		"the parent of those has died":    {"11 1 10 5 ufp: python train.py", "[11] train.py!"},
		"a daemon with a helper":          {"11 1 10 10 ufp: python serve.py\n12 11 10 10: cat", "[11] serve.py"},
		"a daemon beside a dead trainer":  {"ghost 10\n11 1 5 5 of: python a.py\n12 1 5 5 of: python b.py\n13 1 5 5 uf: python a.py", "[11] a.py!, [12] b.py, [13] a.py"},
		"a retitled first process":        {"40 1 40 40 N: trainer\n41 40 40 40 un: " + spawned, "[41] python its parent, pid 40"},
		"a container that only waits":     {"40 1 40 40 N: sleep infinity\n41 40 40 40 un: " + spawned, "[41] python!"},
		"a rank's job in the background":  {"13 1 13 13 u: " + rank + "python -u eval.py", "[13] eval.py"},
		"a lost rank's live job":          {lost + "13 11 13 13 u: " + rank + "python eval.py", "[11 12] train.py!, [13] eval.py its parent, pid 11"},
		"a daemon":                        {"11 1 10 10 uf: python serve.py", "[11] serve.py"},
		"the heirs of two trainers":       {"ghost 10\nghost 20\n11 1 5 5 of: python a.py\n12 1 5 5 of: python a.py\n21 1 5 5 of: python b.py", "[11 12] a.py!, [21] b.py!"},
		"two trainers that forked late":   {"ghost 10\nghost 11\n12 1 5 5 of: python a.py x\n13 1 5 5 of: python a.py y\n14 1 5 5 of: python a.py x", "[12 14] a.py!, [13] a.py!"},
		"a nohup job among host PIDs":     {"ghost 31999\nghost 7\n11 1 5 5 oh: python train.py\n12 11 5 5 ofph: python train.py", "[11] train.py"},
		"a daemon among host PIDs":        {"ghost 31999\n11 1 10 10 of: python serve.py", "[11] serve.py"},
		"Jupyter's kernels": {"10 1 10 5 o: python /bin/jupyter-lab\n11 10 11 11 u: " + kernel + "\n12 10 12 12 u: " + kernel,
			"[10] jupyter-lab, [11] demo.ipynb its parent, pid 10, [12] demo.ipynb its parent, pid 10"},
		"Jupyter has died":        {"11 1 11 11 u: " + kernel, "[11] demo.ipynb!"},
		"a kernel over ssh":       {"7 1 7 7: sshd\n11 7 11 11 u: " + kernel, "[11] demo.ipynb"},
		"a kernel in a container": {"40 1 40 40 n: python run.py\n41 40 41 41 un: " + kernel, "[41] demo.ipynb its parent, pid 40"},
		"a kernel's own job":      {"13 1 11 11 u: JPY_PARENT_PID=10 python train.py", "[13] train.py"},
		"a shell's loop":          {"10 1 10 5: sh -c while :; do x; done\n11 10 10 5: timeout 9 x\n12 11 11 5 u: python train.py", "[12] train.py its parent, pid 10"},
		"a shell's one command":   {"10 1 10 5: sh -c x; true\n11 10 10 5 u: python train.py", "[11] train.py"},
		"a shell's next command":  {"5 1 5 5: bash all.sh\n10 5 5 5: sh -c python a.py; python b.py\n11 10 5 5 u: python a.py", "[11] a.py its parent, pid 10"},
		"a shell's last command":  {"5 1 5 5: bash all.sh\n10 5 5 5: sh -c python a.py; python b.py | tee log\n11 10 5 5 u: python b.py", "[11] b.py its parent, pid 5"},
		"a sweep agent":           {"10 1 10 5: python /bin/wandb agent\n11 10 10 5 u: " + spawned, "[11] python its parent, pid 10"},
		"a service":               {"5 1 5 5: systemd\n11 5 11 11 u: INVOCATION_ID=1 " + rank + "/bin/python -u train.py", "[11] train.py systemd may start it again; to stop its unit: systemctl --user stop train.service"},
	} {
		k, holders := kinOf(c.processes)
		var all []string
		for _, f := range k.Families(holders) {
			var pids []int
			for _, p := range f.Roots {
				pids = append(pids, p.PID)
			}
			starter, _, _ := strings.Cut(f.Starter, " (")
			all = append(all, strings.TrimSpace(fmt.Sprint(pids, " ", f.Name, map[bool]string{true: "!"}[f.Orphan != ""], " ", starter)))
		}
		if got := strings.Join(all, ", "); got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestNoForkIsTheHeirOfOneOfTwoDeadPIDsOnAGuess(t *testing.T) {
	for forks, want := range map[string]string{
		"22 1 5 5 of: python a.py x\n23 1 5 5 of: python a.py y":                               "[]",
		"22 1 5 5 of: python a.py\n23 1 5 5 of: python a.py":                                   "[]",
		"11 1 5 5 of: S=1 python a.py\n22 1 5 5 of: S=1 python a.py\n23 1 5 5 of: python a.py": "[11:10]",
		"11 1 5 5 of: python a.py\n22 1 5 5 of: python a.py":                                   "[11:10 22:20]",
		"22 1 10 10 of: python a.py\n23 1 20 20 of: python a.py":                               "[22:10 23:20]",
	} {
		k, holders := kinOf("ghost 10\nghost 20\n" + forks)
		var heirs []string
		for _, f := range k.Families(holders) {
			for _, heir := range f.Heirs {
				heirs = append(heirs, fmt.Sprint(heir.PID, ":", heir.Of))
			}
			if f.Orphan == "" {
				t.Errorf("%s: %v is no orphan", forks, f.Roots[0].PID)
			}
		}
		if got := fmt.Sprint(heirs); got != want {
			t.Errorf("%s: got %s, want %s", forks, got, want)
		}
	}
}

func TestARenamedWorkerStaysWithAParentThatHasLeftItsSession(t *testing.T) {
	k, holders := kinOf("10 1 10 10 u: python fit.py\n11 10 5 5 ofp: python fit.py")
	k.Snapshot.Get(11).Comm = "pt_data_worker"
	if got := k.Families(holders); len(got) != 1 || got[0].Orphan != "" {
		t.Errorf("got %+v", got)
	}
}

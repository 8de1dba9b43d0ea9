package attribute

import (
	"cmp"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// launcher is what quench knows of one program that starts GPU processes.
type launcher struct {
	name string
	// programs are the executables, scripts and modules that it goes by.
	programs []string
	// restarts, if set, says that it is no part of the jobs that it starts, and how it starts them again.
	restarts string

	// text is in the command line of each of its workers, and variables are in the
	// environment. Unlike the text, those are inherited by all that a worker starts.
	text      string
	variables []string
	// unbuffered means that it runs each worker as `python -u`, and detaches that it gives each a session.
	unbuffered, detaches bool
	// retries means that it starts its workers again as often as their restartsVar says.
	retries bool
	// same are the variables that the workers of one launch agree on, and pidVariable holds the launcher's PID.
	same        []string
	pidVariable string
}

// launchers is the one table of them. Each row follows its source. The first row that fits a worker counts.
func launchers() []launcher {
	return []launcher{
		// vLLM's set_process_title, with its default prefix.
		{name: "vLLM", text: "VLLM::", programs: []string{"vllm", "vllm.entrypoints.openai.api_server"}},
		// SGLang's scheduler, which retitles itself.
		{name: "SGLang", text: "sglang::", programs: []string{"sglang", "sglang.launch_server"}},
		// jupyter_client/launcher.py.
		{
			name: "Jupyter", text: "ipykernel", variables: []string{"JPY_PARENT_PID"}, pidVariable: "JPY_PARENT_PID",
			programs: []string{
				"jupyter", "jupyter-lab", "jupyter-notebook", "jupyter-server", "jupyterhub-singleuser",
				"jupyterlab", "notebook", "jupyter_server",
			},
			restarts: "restarts a kernel that dies, empty; shut the kernel down in Jupyter to prevent that",
		},
		// CPython's multiprocessing/spawn.py and forkserver.py. The workers that it forks are known by their files.
		{name: "multiprocessing", text: "from multiprocessing.spawn import"},
		{name: "multiprocessing", text: "from multiprocessing.forkserver import"},
		// joblib/externals/loky/backend/popen_loky_posix.py.
		{name: "joblib", text: "joblib.externals.loky.backend.popen_loky_posix"},
		// torch/distributed/run.py, and its elastic agent. accelerate uses them for several GPUs.
		{
			name: "torchrun", programs: []string{"torchrun", "torch.distributed.run", "torch.distributed.launch"},
			variables: []string{"TORCHELASTIC_RUN_ID", "LOCAL_RANK"}, unbuffered: true, detaches: true,
			same: []string{"TORCHELASTIC_RUN_ID", "MASTER_PORT", errorFileVar}, retries: true,
		},
		// deepspeed/launcher/launch.py.
		{
			name: "DeepSpeed", programs: []string{"deepspeed", "ds", "deepspeed.launcher.launch"},
			variables: []string{"CROSS_RANK", "LOCAL_RANK"}, unbuffered: true,
			same: []string{"MASTER_PORT", "CUDA_VISIBLE_DEVICES"},
		},
		// accelerate/utils/launch.py.
		{
			name: "accelerate", programs: []string{"accelerate", "accelerate-launch", "accelerate.commands.launch"},
			variables: []string{"ACCELERATE_DYNAMO_BACKEND", "ACCELERATE_DYNAMO_MODE", "ACCELERATE_DYNAMO_USE_FULLGRAPH"},
			retries:   true,
		},
		// The environment of a rank under Open MPI 4, and under MPICH's Hydra.
		{
			name: "mpirun", programs: []string{"mpirun", "mpirun.openmpi", "orterun", "orted", "prterun", "prted"},
			variables: []string{"OMPI_COMM_WORLD_RANK"}, same: []string{"PMIX_NAMESPACE"},
		},
		{name: "mpiexec", programs: []string{"mpiexec", "mpiexec.hydra", "mpiexec.mpich", "hydra_pmi_proxy"}},
		// Their documented purpose.
		{name: "a sweep agent", programs: []string{"wandb", "clearml-agent"}, restarts: "will start its next trial"},
		{
			name: "a job runner", programs: []string{"xargs", "parallel", "watch", "supervisord", "runsv"},
			restarts: "is likely to start another",
		},
	}
}

// errorFileVar names FOLDER/attempt_N/RANK/error.json, where the folder is one launch's.
const errorFileVar = "TORCHELASTIC_ERROR_FILE"

// restartsVar holds the launcher's --max-restarts.
const restartsVar = "TORCHELASTIC_MAX_RESTARTS"

// table is launchers, made once for many questions.
type table []launcher

// run returns the launcher that p is, or nil.
func (t table) run(p *job.Process) *launcher {
	if i := slices.IndexFunc(t, func(l launcher) bool { return slices.ContainsFunc(l.programs, p.Runs) }); i >= 0 {
		return &t[i]
	}
	return nil
}

// DetachesWorkers reports whether p is a launcher that gives each of its workers a session.
func DetachesWorkers(p *job.Process) bool {
	l := table(launchers()).run(p)
	return l != nil && l.detaches
}

// Relauncher returns the launcher that will start a process again if it dies, or nil. Wrappers may be between them.
func Relauncher(p *job.Process, snapshot *job.Snapshot) *job.Process {
	positive := func(text string) bool {
		n, _ := strconv.Atoi(text) // One that is missing counts as none.
		return n > 0
	}
	// A wrapper may have cleared or overwritten the variable, and a configuration file leaves no flag.
	told := positive(p.Env.Get(restartsVar))
	for above := range p.Ancestors(snapshot.Parent) {
		hyphened, _ := job.FlagValue(above.Args, "--max-restarts")
		underscored, _ := job.FlagValue(above.Args, "--max_restarts")
		if told || positive(hyphened) || positive(underscored) {
			if l := table(launchers()).run(above); l != nil && l.retries {
				return above
			}
		}
		told = told || positive(above.Env.Get(restartsVar))
	}
	return nil
}

// workerOf returns the launcher whose marks p has, or nil.
func (t table) workerOf(p *job.Process) *launcher {
	if i := slices.IndexFunc(t, func(l launcher) bool { return l.marks(p) }); i >= 0 {
		return &t[i]
	}
	return nil
}

func (l launcher) marks(p *job.Process) bool {
	lacks := func(key string) bool { return p.Env.Get(key) == "" }
	if l.text == "" && l.variables == nil || len(p.Args) == 0 || slices.ContainsFunc(l.variables, lacks) {
		return false
	}
	// The text is a title, or the start of what an interpreter runs. A mere argument is no mark.
	code, _ := job.FlagValue(p.Args, "-c")
	code = strings.TrimPrefix(code, "import sys; ") // Later Pythons begin their fork server so.
	if !isPython(p) {
		code = ""
	}
	begins := func(text string) bool { return strings.HasPrefix(text, l.text) }
	return slices.ContainsFunc([]string{p.Args[0], code, path.Base(p.Script())}, begins)
}

// launchOf tells one launch from another.
func (l launcher) launchOf(p *job.Process) string {
	words := []string{l.name}
	for _, key := range l.same {
		value := p.Env.Get(key)
		if key == errorFileVar {
			value = path.Dir(path.Dir(value))
		}
		words = append(words, value)
	}
	return strings.Join(words, "\x00")
}

func isPython(p *job.Process) bool {
	return len(p.Args) > 0 && strings.HasPrefix(path.Base(p.Args[0]), "python")
}

// nameOf is what people call the job of these processes: the notebook, the model served, or the script.
func nameOf(root, holder *job.Process) string {
	if notebook := root.Env.Get("JPY_SESSION_NAME"); notebook != "" && strings.Contains(root.Script(), "ipykernel") {
		return path.Base(notebook)
	}
	if root.Runs("vllm") || strings.HasPrefix(root.Script(), "vllm.") || strings.Contains(root.Script(), "sglang") {
		return cmp.Or(modelOf(root.Args), path.Base(root.Script()), root.Program())
	}
	for _, p := range []*job.Process{holder, root} {
		if script := p.Script(); script != "" {
			return path.Base(script)
		}
	}
	if len(holder.Args) > 0 && strings.Contains(holder.Args[0], "::") {
		return holder.Args[0]
	}
	return holder.Program()
}

func modelOf(args []string) string {
	for _, flag := range []string{"--served-model-name", "--model", "--model-path"} {
		if model, given := job.FlagValue(args, flag); given {
			return model
		}
	}
	if i := slices.Index(args, "serve") + 1; i > 0 && i < len(args) && !strings.HasPrefix(args[i], "-") {
		return args[i]
	}
	return ""
}

"""A Ray driver whose actors each leave a daemon in the folder that they are named for."""

import os
import subprocess
import sys
import time
from pathlib import Path

import ray


@ray.remote(num_cpus=0)
class Trainer:
    def leak(self, folder):
        Path(folder).mkdir(exist_ok=True)
        subprocess.run(["setsid", "-f", "actor", "launch", "plain"], cwd=folder, check=True)
        Path(folder, "worker").write_text(str(os.getpid()))

    def run_script(self, folder):
        # The script ends with this worker, however Ray ends that.
        self.script = subprocess.Popen(["setpriv", "--pdeathsig", "KILL", "./job.sh"], cwd=folder)

    def fail(self):
        print("RuntimeError: CUDA error: unspecified launch failure", file=sys.stderr, flush=True)


ray.init(address="127.0.0.1:6379", namespace="test", log_to_driver=False)
actors = []
for name in sys.argv[1:]:
    if name == "fail":
        actors.append(Trainer.options(resources={"gpu-node": 1}).remote())
        actors[-1].fail.remote()
        continue
    if name == "script":
        actors.append(Trainer.remote())
        ray.get(actors[-1].run_script.remote(os.getcwd()))
        continue
    if name == "spawn":
        second = subprocess.Popen([sys.executable, sys.argv[0], "second"], start_new_session=True)
        Path("second.pid").write_text(str(second.pid))
        continue
    actors.append(Trainer.options(lifetime="detached" if "detached" in name else None).remote())
    ray.get(actors[-1].leak.remote(str(Path(name).resolve())))
Path(sys.argv[1] + ".child").write_text(str(subprocess.Popen(["sleep", "1000"]).pid))
Path(sys.argv[1] + ".job").write_text(ray.get_runtime_context().get_job_id())
time.sleep(1000)

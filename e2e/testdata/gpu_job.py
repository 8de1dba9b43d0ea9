"""A job on a stand-in GPU. It writes a row for the driver, which lasts as long as any process shares its lock."""

import fcntl
import multiprocessing
import os
import sys
import time
from pathlib import Path


def use_gpu(index):
    row = Path(os.environ["HOME"], "rows", str(os.getpid()))
    os.open(f"/dev/nvidia{index}", os.O_RDONLY)
    for lock in ("lock", row):
        fcntl.flock(os.open(lock, os.O_CREAT | os.O_RDONLY, 0o666), fcntl.LOCK_SH)
    row.write_text(f"GPU-{'ab'[index] * 4}, {os.getpid()}, 9000")


def work(index):
    use_gpu(index)
    Path(f"ready{index}").write_text(str(os.getpid()))
    time.sleep(1000)


if __name__ == "__main__":
    how = sys.argv[1]
    if how == "rank":
        work(int(os.environ["LOCAL_RANK"]))
    elif how == "loaders":
        use_gpu(0)
        for _ in range(3):
            multiprocessing.get_context("fork").Process(target=time.sleep, args=(1000,)).start()
        Path("ready0").write_text(str(os.getpid()))
    elif how == "alone":
        work(0)
    elif how == "daemon":
        if os.fork() or os.setsid() or os.fork():
            os._exit(0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        with multiprocessing.get_context("fork").Pool(5) as pool:
            pool.map(abs, range(9))
        work(0)
    else:
        for index in range(2):
            multiprocessing.get_context(how).Process(target=work, args=(index,)).start()
    time.sleep(1000)

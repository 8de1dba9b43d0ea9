"""Two ranks with DataLoader workers that deadlock in a collective, deaf to TERM."""

import fcntl
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

lock = os.open("lock", os.O_CREAT | os.O_RDONLY, 0o644)
fcntl.flock(lock, fcntl.LOCK_SH)
signal.signal(signal.SIGTERM, lambda *_: None)

dist.init_process_group("gloo")
rank = dist.get_rank()
loader = DataLoader(
    TensorDataset(torch.ones(64, 4)),
    num_workers=2,
    persistent_workers=True,
    multiprocessing_context="fork",
)
(batch,) = next(iter(loader))
dist.all_reduce(batch)
print("step 1", flush=True)
if os.environ.get("QUENCH_ATTEMPT", "1") == "1":
    Path(f"rank{rank}").write_text(str(os.getpid()))
    # Each rank waits for the other to be the source.
    dist.broadcast(batch, src=1 - rank)
    dist.recv(batch, src=1 - rank)

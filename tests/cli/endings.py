"""A script with three norms, of which only the first is followed by an activation. It ends as it is told.

usage: endings.py NORMS ENDING, where NORMS has an "s" for each synchronised norm and a "p" for each plain one
"""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
norms, ending = sys.argv[1:]
dist.init_process_group("gloo", os.environ["STORE"], rank=int(os.environ["RANK"]), world_size=2)
first, second, third = ({"s": nn.SyncBatchNorm, "p": nn.BatchNorm1d}[norm](100) for norm in norms)
model = nn.parallel.DistributedDataParallel(nn.Sequential(first, nn.SiLU(), second, nn.Linear(100, 100), third))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(1, 5):
    loss = model(torch.randn(1000, 100)).square().mean()
    if (step, dist.get_rank()) == ({"error at once": 1}.get(ending, 4), int("peer" in ending)):
        if "error" in ending:
            raise KeyError("the script's own")
        if "SIG" in ending:
            os.kill(os.getpid(), getattr(signal, ending))
        if ending == "peer leaves":
            os._exit(0)
    loss.backward()
    optimizer.step()
    print(f"step {step}\n", end="", file=sys.stderr)
if ending == "apart":
    os._exit(0) if dist.get_rank() else time.sleep(0.5)
else:
    dist.barrier()
    dist.destroy_process_group()

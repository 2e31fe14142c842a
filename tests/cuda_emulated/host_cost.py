"""Counts what one forward and backward of a small CUDA layer cost the host, on two emulated ranks.

    python -m tests.cuda_emulated.host_cost [--by-function]

Counts, unlike times, are the same on the emulation as on a GPU. It uses the public API alone.
"""

import argparse
import collections
import json
import os
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

from tests.cuda_emulated.emulation import device
from tests.cuda_emulated.emulation.work import device_work
from tests.rig.cluster import Cluster
from tests.rig.oracle import check_step, make_batch, randomise

SHAPE, REPEATS = (2, 64, 8, 8), 10
STEPS = {  # the layer's activation, whether it gets a mask and a residual, and what is fused with it
    "usual": (None, False, None),
    "with an activation, a mask and a residual": (nn.SiLU(), True, None),
    "a fused norm and SiLU": (None, False, nn.SiLU()),
}
OURS = tuple(f"{os.sep}{package}{os.sep}" for package in ("syncbn_adapters", "syncbn_core"))
STAND_INS = os.path.join("cuda_emulated", "emulation")


class Calls:
    """A profile function that is blind inside the stand-ins, which on a GPU are compiled code."""

    def __init__(self):
        self.python, self.builtin = collections.Counter(), collections.Counter()
        self._stand_in = None

    def __call__(self, frame, event, argument):
        if self._stand_in is not None:
            if event == "return" and frame is self._stand_in:
                self._stand_in = None
        elif event == "call" and STAND_INS in frame.f_code.co_filename:
            self._stand_in = frame
        elif event == "call":
            self.python[frame.f_code.co_filename, frame.f_code.co_name] += 1
        elif event == "c_call" and argument is not sys.setprofile:
            self.builtin[argument.__name__] += 1


def measure(job, step):
    """The counts of one step, and its calls by function. Of several, that in which the peer was least late."""
    activation, has_extras, fused = STEPS[step]
    call = layer = randomise(job.layer(SHAPE[1], activation=activation))
    batches = [make_batch(rank, SHAPE, masked=has_extras, residual=has_extras) for rank in job.everyone]
    if fused is not None:
        call = job.api.fuse(nn.Sequential(layer, fused))
    for _ in range(3):
        check_step(job, layer, batches, activation=activation or fused, call=call)
    x, dy, mask, residual = (part if part is None else part.to(job.device) for part in batches[job.rank])
    extras = {"mask": mask, "residual": residual.requires_grad_()} if has_extras else {}
    leaves = [x.requires_grad_(), *layer.parameters(), *[residual] * has_extras]

    def once():
        calls = Calls()
        with torch.autograd.set_multithreading_enabled(False), device_work() as work:  # a profile sees one thread
            sys.setprofile(calls)
            torch.autograd.grad(call(x, **extras), leaves, dy)
            sys.setprofile(None)
        return calls, work

    calls, work = min((once() for _ in range(REPEATS)), key=lambda counted: counted[0].python.total())
    totals = {
        "calls of our Python functions": sum(
            n for (file, _), n in calls.python.items() if any(p in file for p in OURS)
        ),
        "calls of any Python function": calls.python.total(),
        "calls of built-in functions and methods": calls.builtin.total(),
        "device allocations": work.allocations,
        "launches": work.launches,
        "launches of our kernels": work.ours.total(),
    }
    functions = {f"{os.sep.join(Path(file).parts[-2:])}: {name}": n for (file, name), n in calls.python.most_common()}
    return totals, functions


def report(job, path):
    tables = {step: measure(job, step) for step in STEPS}
    if job.rank == 0:
        Path(path).write_text(json.dumps(tables))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--by-function", action="store_true", help="also list the Python functions")
    options = parser.parse_args()
    device.build()
    cluster = Cluster("tests.cuda_emulated.driver", "2")
    with tempfile.NamedTemporaryFile() as file:
        try:
            failure = cluster.run("tests.cuda_emulated.host_cost", "report", {"path": file.name}, {})
        finally:
            cluster.stop()
        if failure:
            sys.exit(failure)
        tables = json.load(file)
    for step, (totals, functions) in tables.items():
        print(step)
        for name, count in {**totals, **(functions if options.by_function else {})}.items():
            print(f"{count:7g}  {name}")


if __name__ == "__main__":
    main()

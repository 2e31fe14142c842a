"""Fused on two ranks, a random program gives what it gives in one process with torch's layers."""

import os
import warnings

import pytest
import torch

from tests.drop_in.random_programs import LENGTH, STEPS, WIDTH, Program
from tests.rig.oracle import assert_close, make_batch

pytestmark = pytest.mark.layout("2")

PROGRAMS = int(os.environ.get("RANDOM_PROGRAMS", 30))
FIRST = int(os.environ.get("RANDOM_PROGRAMS_FROM", 0))


def results(program, units, batches, rank):
    """For each step: what belongs to the samples, the parameters' gradients, and the buffers."""
    for step in range(STEPS):
        x, dy = (torch.cat([batch[part] for batch in batches[step]]) for part in (0, 1))
        units.zero_grad()
        y, observed = program.run(units, step, x.requires_grad_(), dy, rank)
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in units.parameters()]
        yield {"output": y.detach(), "input": x.grad, **observed}, gradients, [b.clone() for b in units.buffers()]


def oracle(program, batches):
    """None if the program changes a tensor that torch has saved, whether torch notices or not."""

    def check_at_unpacking(packed):
        if packed[0].dim() > 1 and not torch.equal(*packed):  # the others are running statistics
            raise RuntimeError("changed in-place")
        return packed[0]

    try:
        with torch.autograd.graph.saved_tensors_hooks(lambda t: (t.detach(), t.detach().clone()), check_at_unpacking):
            list(results(program, program.build(), batches, None))
        return list(results(program, program.build(), batches, None))
    except RuntimeError as error:
        assert "inplace" in str(error) or "in-place" in str(error), error
        return None


def check(job, seed):
    """Whether the program is valid, and how many layers it joined."""
    program = Program(seed)
    shapes = [(rank + 2, WIDTH, LENGTH) for rank in job.everyone]
    batches = [[make_batch(r, shapes[r], torch.float64, seed=step) for r in job.everyone] for step in range(STEPS)]
    if (expected := oracle(program, batches)) is None:
        return False, 0
    units = job.api.fuse(job.api.convert(program.build()), recompute=program.recompute)
    mine = slice(0, 2) if job.rank == 0 else slice(2, None)
    actual = results(program, units, [[own[job.rank]] for own in batches], job.rank)
    for step, ((ours, gradients, buffers), (theirs, *whole)) in enumerate(zip(actual, expected)):
        where = f"program {seed}, step {step}"
        ways = program.ways[step]
        assert ours.keys() == {key for key in theirs if isinstance(key, str) or ways[key].observer[2] != 1 - job.rank}
        for key, value in ours.items():
            assert_close(value, theirs[key][mine], 1e-8, f"{where}, {key}")
        scale = max(1, *(gradient.abs().max() for gradient in whole[0]))
        for total, wanted in zip(map(sum, zip(*job.share(gradients))), whole[0]):
            assert_close(total / scale, wanted / scale, 1e-8, f"{where}, a parameter")
        for buffer, wanted in zip(buffers, whole[1]):
            assert_close(buffer, wanted, 1e-8, f"{where}, a buffer")
    return True, sum(layer.activation is not None for layer in job.api.describe(units).layers)


def test_each_gives_the_oracle(job):
    warnings.filterwarnings("ignore", "fuse joined no layer|fuse.recompute")
    seeds, checked, joined = iter(range(FIRST, FIRST + 3 * PROGRAMS)), 0, 0
    while checked < PROGRAMS:
        seed = next(seeds)
        try:
            is_valid, count = check(job, seed)
        except Exception as error:
            raise AssertionError(f"program {seed}") from error
        checked, joined = checked + is_valid, joined + count
    assert joined > checked / 2

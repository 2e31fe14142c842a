"""Fused on two ranks, a random program gives what it gives in one process with torch's layers."""

import os
import warnings

import pytest
import torch

from tests.drop_in.random_programs import LENGTH, STEPS, WIDTH, CheckedRun, Program, Run
from tests.rig.oracle import assert_close, make_batch

pytestmark = pytest.mark.layout("2")

PROGRAMS = int(os.environ.get("RANDOM_PROGRAMS", 100))
COMPILED_PROGRAMS = int(os.environ.get("RANDOM_COMPILED_PROGRAMS", 6))
FIRST = int(os.environ.get("RANDOM_PROGRAMS_FROM", 0))


def results(program, units, batches, rank, kind=Run):
    """For each step: what belongs to the samples, the parameters' gradients, and the buffers."""
    for step in range(STEPS):
        x, dy = (torch.cat([batch[part] for batch in batches[step]]) for part in (0, 1))
        units.zero_grad()
        y = program.forward(run := kind(units, rank), step, x.requires_grad_())
        buffers = [buffer.clone() for buffer in units.buffers()]
        program.backward(run, step, x, (y * dy).sum())
        if rank is None:  # torch's layers move them again in a recomputation
            for buffer, once in zip(units.buffers(), buffers):
                buffer.copy_(once)
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in units.parameters()]
        own = {("output", None): y.detach(), ("input", None): x.grad, **run.gradients()}
        yield own, gradients, [buffer.clone() for buffer in units.buffers()]


def oracle(program, batches):
    """None if torch refuses the program, or if it is not well defined there."""
    try:
        list(results(program, program.build(), batches, None, CheckedRun))
        steps = list(results(program, program.build(), batches, None))
    except (RuntimeError, AssertionError):
        return None
    return steps if all(value.isfinite().all() for own, *rest in steps for value in [*own.values(), *rest[0]]) else None


def check(job, program):
    """Whether the program is valid, and how many layers it joined."""
    shapes = [(rank + 2, WIDTH, LENGTH) for rank in job.everyone]
    batches = [[make_batch(r, shapes[r], torch.float64, seed=step) for r in job.everyone] for step in range(STEPS)]
    if (expected := oracle(program, batches)) is None:
        return False, 0
    job.set(SYNCBN_KERNELS=program.kernels)
    units = job.api.fuse(job.api.convert(program.build()), recompute=program.recompute)
    mine = slice(0, 2) if job.rank == 0 else slice(2, None)
    actual = results(program, units, [[own[job.rank]] for own in batches], job.rank)
    for step, ((ours, gradients, buffers), (theirs, *whole)) in enumerate(zip(actual, expected)):
        assert ours.keys() <= theirs.keys()
        for key, wanted in theirs.items():
            if key[1] in (None, job.rank):
                assert_close(ours.get(key, torch.zeros_like(wanted[mine])), wanted[mine], 1e-8, f"step {step}, {key}")
        scale = max(1, *(gradient.abs().max() for gradient in whole[0]))
        for total, wanted in zip(map(sum, zip(*job.share(gradients))), whole[0]):
            assert_close(total / scale, wanted / scale, 1e-8, f"step {step}, a parameter")
        for buffer, wanted in zip(buffers, whole[1]):
            assert_close(buffer, wanted, 1e-8, f"step {step}, a buffer")
    return True, sum(layer.activation is not None for layer in job.api.describe(units).layers)


def check_many(job, done, count, compiles):
    warnings.simplefilter("ignore")
    seeds, checked, joined = iter(range(FIRST + 4 * done, FIRST + 4 * (done + count) + 8)), 0, 0
    while checked < count:
        program = Program(next(seeds), compiles)
        if compiles:
            torch._dynamo.reset()
        try:
            is_valid, layers = check(job, program)
        except Exception as error:
            raise AssertionError(str(program)) from error
        checked, joined = checked + is_valid, joined + layers
    assert joined > checked / 2


@pytest.mark.parametrize("done", range(0, PROGRAMS, 500))  # since a test has a time limit
def test_each_gives_the_oracle(job, done):
    check_many(job, done, min(500, PROGRAMS - done), compiles=False)


@pytest.mark.compiles
@pytest.mark.parametrize("done", range(0, COMPILED_PROGRAMS, 50))
def test_so_does_each_with_compiled_parts(job, done):
    check_many(job, done, min(50, COMPILED_PROGRAMS - done), compiles=True)

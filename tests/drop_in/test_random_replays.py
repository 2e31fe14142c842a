"""Seeded programs of blocks and checkpoints, nested at random, against the same programs without the checkpoints."""

import contextlib
import copy
import functools
import os
import random
import warnings

import pytest
import torch
from torch import nn

from tests.contract.test_recomputation import WRAPPERS
from tests.rig.oracle import assert_close, make_batch, randomise

pytestmark = pytest.mark.layout("2")

PROGRAMS = int(os.environ.get("RANDOM_REPLAYS", 20))
SHAPE = (4, 3, 5)


def draw_block(draw):
    return draw.choice(["unsynced", "absent", "mask", "mask function", "nothing"]), draw.randrange(1000)


def draw_body(draw, depth=0):
    def part():
        kind = draw.choice(["call", "block", "checkpoint"]) if depth < 4 else "call"
        if kind == "call":
            return kind, draw.randrange(3), None
        return kind, draw_block(draw) if kind == "block" else draw.choice(list(WRAPPERS)), draw_body(draw, depth + 1)

    return [part() for _ in range(draw.randint(1, 2))]


def enter(job, layers, kind, seed):
    mask = torch.rand(SHAPE[0], SHAPE[2], generator=torch.Generator().manual_seed(seed + job.rank)) < 0.8
    if kind == "mask":
        return job.api.masked(layers[seed % 3 :], mask)
    if kind == "mask function":
        return job.api.masked(layers, lambda name, x: None if int(name) == seed % 3 else mask.roll(int(name), 0))
    if kind == "absent" and job.rank == seed % 2:
        return job.api.absent()
    return job.api.unsynced() if kind == "unsynced" else contextlib.nullcontext()


def run(job, layers, has_checkpoints, body, x):
    for kind, which, inner in body:
        function = functools.partial(run, job, layers, has_checkpoints, inner)
        if kind == "call":
            x = x + layers[which](x).sin()
        elif kind == "block":
            with enter(job, layers, *which):
                x = function(x)
        else:
            x = WRAPPERS[which](function, x) if has_checkpoints else function(x)
    return x


def test_checkpoints_change_nothing(job):
    warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
    for seed in range(PROGRAMS):
        draw = random.Random(seed)
        original = nn.ModuleList(randomise(job.layer(name=f"bn{n}", dtype=torch.float64), n) for n in range(3))
        original[2].eval()
        bodies, order, late = [draw_body(draw) for _ in range(3)], draw.sample(range(3), 3), draw_block(draw)
        results = []
        for has_checkpoints in (False, True):
            layers = copy.deepcopy(original)
            batches = [make_batch(job.rank, SHAPE, torch.float64, seed=n) for n in range(3)]
            outputs = [run(job, layers, has_checkpoints, *pair) for pair in zip(bodies, inputs_of(batches))]
            with enter(job, layers, *late) if has_checkpoints else contextlib.nullcontext():
                for n in order:
                    outputs[n].backward(batches[n].dy)
            gradients = [leaf.grad for leaf in (*inputs_of(batches), *layers.parameters()) if leaf.grad is not None]
            results.append([*gradients, *layers.buffers()])
        assert len(results[0]) == len(results[1])
        for expected, actual in zip(*results):
            assert_close(actual, expected, 1e-10, f"program {seed}")


def inputs_of(batches):
    return [batch.x.requires_grad_() for batch in batches]

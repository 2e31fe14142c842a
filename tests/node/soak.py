"""A seeded soak of the shared-memory allgather: mixed sizes, random pauses, every byte checked, and no growth.

Run it with `python -m tests.node.soak [--rounds N]`.
"""

import argparse
import ctypes
import gc
import mmap
import os
import random
import sys
import time
from pathlib import Path

import numpy as np

from syncbn_adapters._native import extension
from syncbn_core.collective import UnequalSizes
from tests.node.job import Job

LIBC = ctypes.CDLL(None)
LONGEST = 4 * extension.SLOT_BYTES
STAGES = 10
ALLOWED_GROWTH = {"resident bytes": 2 * 2**20, "Python blocks": 200, "descriptors": 0}
# AddressSanitizer keeps freed memory aside to catch its reuse.
if "asan" in os.environ.get("LD_PRELOAD", ""):
    del ALLOWED_GROWTH["resident bytes"]


def usage():
    gc.collect()
    if hasattr(LIBC, "malloc_trim"):  # Memory that glibc keeps for later is not growth.
        LIBC.malloc_trim(0)
    return {
        "resident bytes": int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE,
        "Python blocks": sys.getallocatedblocks(),
        "descriptors": len(os.listdir("/proc/self/fd")),
    }


def draw_length(shared):
    kind = shared.random()
    if kind < 0.01:
        return shared.randrange(LONGEST)
    if kind < 0.02:
        return shared.randrange(1, 4) * extension.SLOT_BYTES + shared.randrange(-1, 2)
    return shared.randrange(64 if kind < 0.3 else 8192)


def pause(own):
    """Pauses that end while the peers yield, while they sleep, and after they have checked on this rank."""
    chance = own.random()
    if chance < 0.01:
        time.sleep(0.12 if chance < 0.00001 else own.uniform(0, 0.03 if chance < 0.0003 else 0.0002))


def run_stage(member, seed, rounds):
    shared, own = random.Random(seed), random.Random(f"{seed} {member.index}")
    # Each payload is a window at a random place in its rank's row, so a stale or misplaced byte differs.
    sources = np.random.default_rng(shared.getrandbits(64)).integers(0, 256, (member.size, 2 * LONGEST), np.uint8)
    for round_ in range(rounds):
        start, length = shared.randrange(LONGEST), draw_length(shared)
        expected = sources[:, start : start + length]
        pause(own)
        if shared.random() < 0.001:
            disagree(member, sources[member.index, : length + member.index % 2])
        gathered = member.allgather(expected[member.index])
        assert gathered.tobytes() == expected.tobytes(), f"rank {member.index}, seed {seed!r}, round {round_}"


def disagree(member, vector):
    try:
        member.allgather(vector)
    except UnequalSizes:
        return
    raise AssertionError("unequal sizes went unnoticed")


def measure_stage(member, seed, rounds):
    run_stage(member, seed, rounds)
    return usage()


def soak(rounds, ranks=4, seed=0, report=lambda line: None):
    """Growth is counted from the end of the second stage, when the allocators have settled."""
    history = []
    with Job(ranks) as job:
        for stage in range(STAGES):
            done, goal = rounds * stage // STAGES, rounds * (stage + 1) // STAGES
            job.start(measure_stage, f"{seed} {stage}", goal - done)
            history.append(job.results(patience=None))
            report(f"{goal:>9,} rounds; rank 0 holds {history[-1][0]}")
    for rank, (before, after) in enumerate(zip(history[1], history[-1])):
        for name, allowed in ALLOWED_GROWTH.items():
            assert after[name] - before[name] <= allowed, f"rank {rank}: {name} {before[name]} -> {after[name]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1_000_000)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.ranks < 2:
        parser.error("--ranks must be at least 2")
    started = time.monotonic()
    soak(options.rounds, options.ranks, options.seed, report=print)
    print(f"no wrong byte and no growth, in {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    from tests.node import soak as importable  # The ranks find their function by its module's name.

    importable.main()

"""Whole jobs for torch's layer, under `syncbn run`."""

import torch

from tests.rig.cluster import ROOT
from tests.rig.command import SYNCBN, run, said
from tests.rig.oracle import assert_close
from tests.rig.torchrun import launchers

UNCHANGED = ROOT / "tests/cli/unchanged.py"
FIRST_LINE = "syncbn: 1 layer pools 2 ranks over shared memory;{} no plain norm trains alone."


def test_torchs_layer_under_torchrun_and_fused_in_spawned_workers(tmp_path):
    assert "syncbn" not in UNCHANGED.read_text()
    results = []
    for command, line in [
        ([*launchers([2])[0], "-m", "syncbn", "run", UNCHANGED, "torchrun"], ""),
        ([SYNCBN, "run", "--fuse", UNCHANGED, "spawn"], " 0 of 1 joined an activation;"),
    ]:
        done = run(*command, cwd=tmp_path, PYTHONPATH=str(ROOT))
        assert done.returncode == 0, done.stderr
        assert said(done) == [FIRST_LINE.format(line)]
        results.append([torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2)])
    for whole, fused in zip(*results):
        assert fused["held"] < 0.75 * whole["held"]
        for ours, expected in zip(fused["gradients"], whole["gradients"]):
            assert_close(ours, expected, 1e-12)


def test_forked_workers(tmp_path):
    done = run(SYNCBN, "run", UNCHANGED, "fork", cwd=tmp_path, PYTHONPATH=str(ROOT))
    assert done.returncode == 0, done.stderr
    assert said(done) == [FIRST_LINE.format("")]

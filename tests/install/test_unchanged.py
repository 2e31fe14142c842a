"""Whole jobs for torch's layer, under `syncbn run`."""

import torch

from tests.rig.cluster import ROOT
from tests.rig.command import SYNCBN, run, said
from tests.rig.oracle import assert_close
from tests.rig.torchrun import launchers

UNCHANGED = ROOT / "tests/cli/unchanged.py"


def test_torchs_layer_under_torchrun_and_fused_in_spawned_workers(tmp_path):
    assert "syncbn" not in UNCHANGED.read_text()
    results = []
    for command, line in [
        ([*launchers([2])[0], "-m", "syncbn", "run", UNCHANGED, "torchrun"], "took over 4 x"),
        ([SYNCBN, "run", "--fuse", UNCHANGED, "spawn"], "took over and fused 4 x"),
    ]:
        done = run(*command, cwd=tmp_path, PYTHONPATH=str(ROOT))
        assert done.returncode == 0, done.stderr
        assert said(done) == [f"syncbn: {line} torch.nn.SyncBatchNorm, in a job of 2 ranks."]
        results.append([torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2)])
    for whole, fused in zip(*results):
        assert fused["held"] < 0.75 * whole["held"]
        for ours, expected in zip(fused["gradients"], whole["gradients"]):
            assert_close(ours, expected, 1e-12)


def test_forked_workers(tmp_path):
    done = run(SYNCBN, "run", UNCHANGED, "fork", cwd=tmp_path, PYTHONPATH=str(ROOT))
    assert done.returncode == 0, done.stderr
    assert said(done) == ["syncbn: took over 4 x torch.nn.SyncBatchNorm, in a job of 2 ranks."]

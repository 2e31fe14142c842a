"""Other people's scripts and converters, under `syncbn run` and `patch`."""

import copy
import re
import sys
from pathlib import Path

import pytest
import timm
import torch

import syncbn
from tests.rig.cluster import ROOT
from tests.rig.command import SYNCBN, run, said
from tests.rig.oracle import assert_close, make_batch
from tests.rig.torchrun import launchers


def test_lightnings_own_option(tmp_path):
    script = Path(__file__).with_name("lightning_script.py")
    done = run(SYNCBN, "run", "--fuse", script, cwd=tmp_path, PYTHONPATH=str(ROOT))
    assert done.returncode == 0 and done.stdout.count("matches") == 2, done.stderr
    assert said(done)[0].startswith("syncbn: 2 layers pool 2 ranks over shared memory; 2 of 2 joined")


def test_timms_plain_model_under_ddp_is_converted(tmp_path):
    script = ROOT / "tests/cli/plain.py"
    done = run(
        *launchers([2])[0], "-m", "syncbn", "run", "--convert", script, "timm", cwd=tmp_path, PYTHONPATH=str(ROOT)
    )
    assert done.returncode == 0 and len(list(tmp_path.glob("passed.*"))) == 2, done.stderr
    assert said(done)[0].startswith("syncbn: 33 layers pool 2 ranks over shared memory;")


def test_recompute_spares_a_resnet_the_memory_that_the_report_says(tmp_path):
    script, held = Path(__file__).with_name("resnet_script.py"), {}
    for options in [], ["-m", "syncbn", "run", "--convert", "--recompute", "--report"]:
        done = run(*launchers([2])[0], *options, script, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        held[bool(options)] = float(done.stdout)
    reported = float(re.search(r"fusing spared (\S+) MB", done.stderr)[1])
    assert held[True] <= 0.6 * held[False] and reported == pytest.approx(held[False] - held[True], rel=0.1)


def test_a_pretrained_resnet_learns_digits_and_loads_without_us(tmp_path):
    example = ROOT / "examples/fine_tune_resnet.py"
    assert "syncbn" not in example.read_text()
    done = run(*launchers([2])[0], "-m", "syncbn", "run", "--fuse", example, cwd=tmp_path)
    assert done.returncode == 0 and float(done.stdout.split("accuracy")[1]) > 0.85, done.stdout + done.stderr
    code = """
import sys; sys.modules.update(syncbn=None, syncbn_adapters=None, syncbn_core=None)
import timm, torch, fine_tune_resnet as example
model = timm.create_model("resnet18", in_chans=1, num_classes=10).eval()
model.load_state_dict(torch.load("resnet18-digits.pt"))
images, labels = (tensor[: example.TEST_IMAGES] for tensor in example.digits())
print(f"accuracy {(model(images).argmax(1) == labels).float().mean():.3f}")
"""
    loaded = run(sys.executable, "-c", code, cwd=tmp_path, PYTHONPATH=str(example.parent))
    assert loaded.stdout and loaded.stdout in done.stdout, loaded.stderr


@pytest.mark.layout("2")
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("converter", ["timm", "torch"])
def test_timms_layers_keep_their_activations(job, converter):
    reference = timm.create_model("mobilenetv3_small_050", num_classes=3).double()
    with syncbn.patch(fuse=True):
        owner = timm.layers if converter == "timm" else torch.nn.SyncBatchNorm
        model = torch.nn.parallel.DistributedDataParallel(owner.convert_sync_batchnorm(copy.deepcopy(reference)))
    inputs = [make_batch(rank, (2 + rank, 3, 32, 32), torch.float64).x for rank in job.everyone]
    model(inputs[job.rank]).sin().sum().backward()
    reference(torch.cat(inputs)).sin().sum().backward()
    for ours, expected in zip(model.parameters(), reference.parameters()):
        assert_close(ours.grad * job.size, expected.grad, 1e-8)
    assert sum(layer.activation is not None for layer in syncbn.describe(model).layers) > 15

"""What needs a process of its own: the example under `torch_xla.launch`, SPMD and torch.compile."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]


def run(*arguments, **variables):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def test_the_example_learns_what_only_pooled_statistics_show():
    output = run(ROOT / "examples/xla_train.py")
    assert "accuracy on 4 replicas" in output and float(output.split()[-1]) > 0.9


def test_spmd():
    assert "SPMD matches the oracle" in run(Path(__file__).with_name("spmd_job.py"), XLA_FLAGS="")


def test_torch_compile_on_one_device():
    assert "matches the oracle" in run(Path(__file__).with_name("compile_job.py"), CPU_NUM_DEVICES="1")

"""What needs processes of its own: a job of two, the example, and imports."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=200)


def test_two_processes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {**os.environ, "XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    logs = [tmp_path / f"{process}.log" for process in range(2)]
    with ExitStack() as stack:
        jobs = []
        for process, log in enumerate(logs):
            command = [sys.executable, "-m", "tests.runtimes.jax.two_process_job", str(port), str(process)]
            output = stack.enter_context(log.open("w"))
            jobs.append(subprocess.Popen(command, cwd=ROOT, env=environment, stdout=output, stderr=output))
            stack.callback(jobs[-1].kill)
        stack.callback(lambda: print(*(log.read_text() for log in logs)))
        assert [job.wait(timeout=120) for job in jobs] == [0, 0]
    assert all("all checks passed" in log.read_text() for log in logs)


def test_the_example_learns():
    result = python("examples/jax_train.py")
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.split("accuracy")[1]) > 0.9


@pytest.mark.parametrize("name", ["SyncBatchNorm", "LinenSyncBatchNorm"])
def test_only_the_modules_need_flax(name):
    result = python(
        "-c",
        "import sys; sys.modules['flax'] = None\n"
        "from syncbn_adapters.jax import axis_index_groups, sync_batch_norm\n"
        "print(sorted({'torch', 'mxnet', 'mpi4py'} & set(sys.modules)))\n"
        f"from syncbn_adapters.jax import {name}",
    )
    assert result.stdout == "[]\n"
    assert f"ImportError: syncbn_adapters.jax.{name} needs Flax; install it with" in result.stderr


def test_a_missing_jax(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    monkeypatch.delitem(sys.modules, "syncbn_adapters.jax", raising=False)
    with pytest.raises(ImportError, match=r"pip install 'syncbn\[jax\]'"):
        import syncbn_adapters.jax  # noqa: F401

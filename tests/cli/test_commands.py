"""The commands and the example, as a user starts them. tests/install runs the demo."""

import functools
import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from syncbn_adapters import _cli
from syncbn_adapters._cli import bench, check, start
from tests.rig.bench import check_report
from tests.rig.cluster import ROOT, clean_environment
from tests.rig.command import SYNCBN
from tests.rig.torchrun import torchrun


def test_the_example():
    [(code, output, errors)] = torchrun(str(ROOT / "examples/torchrun_train.py"))
    assert code == 0, errors
    assert float(output.split("accuracy")[1]) > 0.95


def test_check_on_two_nodes():
    flag = {"BYTEPS_SYNC_BN_GLOBAL": "0"}
    first, second = torchrun("--no-python", SYNCBN, "check", "--json", nodes=[flag, flag])
    assert (first[0], second[0], second[1]) == (0, 0, ""), first[2] + second[2]
    report = json.loads(first[1])
    assert report["ok"] and report["runtime"] == "torch_distributed" and report["allgather_us"] > 0
    assert report["nodes"] == {"node 0": [0, 1], "node 1": [2, 3]} and report["groups"] == [[0, 1], [2, 3]]
    assert (report["transport"], report["kernels"]) == ("shared memory", "native")


def test_check_fails_when_a_flag_reached_only_one_node():
    nodes = [{"BYTEPS_SYNC_BN_GLOBAL": "1"}, {}]
    for code, _, errors in torchrun("-m", "syncbn_adapters", "check", nodes=nodes, ranks=1):
        assert code != 0 and "FAILED. SyncError: the ranks disagree on BYTEPS_SYNC_BN_GLOBAL" in errors


def test_check_fails_where_nodes_of_one_rank_synchronise_nothing():
    variables = {"BYTEPS_SYNC_BN_GLOBAL": "0", "SYNCBN_SCOP": "global"}
    (code, output, errors), _ = torchrun("-m", "syncbn_adapters", "check", nodes=[variables] * 2, ranks=1)
    assert code != 0 and "FAILED: nothing is synchronised" in output and "Did you mean SYNCBN_SCOPE?" in errors


def test_bench():
    [(code, output, errors)] = torchrun("-m", "tests.rig.bench", "--json", nodes=[{"PYTHONPATH": str(ROOT)}])
    assert code == 0, errors
    check_report(report := json.loads(output), "shared memory")
    assert "torch.nn.SyncBatchNorm fails here" in report["left_out"]
    lines = bench._in_words(report).splitlines()
    assert "transport  shared memory" in lines and lines[-1].split()[:2] == ["syncbn,", "recompute"]


def test_check_alone_says_so_and_notices_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setenv("SYNCBN_TIMEOUT", "60")
    assert _cli.main(["check", "--device", "cpu"]) == 0
    assert "OK, but for one process only" in capsys.readouterr().out
    monkeypatch.setenv("SYNCBN_KERNELS", "portable")
    monkeypatch.setattr(
        "syncbn_adapters._torch.step.reducers.core.inverse_std", lambda variance, eps: (variance + 0.01) ** -0.5
    )
    assert check.run_check(None, "cpu", as_json=True) == 1
    assert json.loads(capsys.readouterr().out)["wrong_ranks"] == [0]


@pytest.mark.parametrize("arguments", [[], ["check", "--scope", "local"], ["demo", "--plot", "no/such/folder.png"]])
def test_bad_arguments(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        _cli.main(arguments)
    assert (arguments or ["command"])[-1] in capsys.readouterr().err


def test_check_under_srun():
    """SLURM's variables stand in for srun."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        job = {"MASTER_PORT": str(probe.getsockname()[1]), "SLURM_STEP_NUM_TASKS": "2"}
    job.update(SLURM_STEP_NODELIST="127.0.0.[1-2],other", CUDA_VISIBLE_DEVICES="")
    environments = [clean_environment(SLURM_PROCID=rank, SLURM_LOCALID=rank, **job) for rank in "01"]
    with ThreadPoolExecutor() as threads:
        run = functools.partial(subprocess.run, [SYNCBN, "check", "--json"], capture_output=True, timeout=200)
        first, second = threads.map(lambda environment: run(env=environment), environments)
    assert (first.returncode, second.returncode) == (0, 0), first.stdout + first.stderr
    assert json.loads(first.stdout)["groups"] == [[0, 1]]


def test_check_takes_the_one_gpu_that_a_rank_is_shown(monkeypatch):
    monkeypatch.setattr("torch.cuda.set_device", lambda index: None)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    assert str(start._device("cuda", 3)) == "cuda:0"
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    assert str(start._device("cuda", 1)) == "cuda:1"
    with pytest.raises(ValueError, match="local rank 3 has no GPU of its own"):
        start._device("cuda", 3)

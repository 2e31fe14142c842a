"""`syncbn run`, on scripts that know nothing of it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.rig.cluster import ROOT, clean_environment
from tests.rig.oracle import assert_close
from tests.rig.torchrun import launchers

SYNCBN = str(Path(sys.executable).with_name("syncbn"))
UNCHANGED = Path(__file__).with_name("unchanged.py")
NOTHING = "syncbn: took over nothing"


def run(*command, cwd, **variables):
    (cwd / "temporary").mkdir(exist_ok=True)
    environment = clean_environment(CUDA_VISIBLE_DEVICES="", TMPDIR=str(cwd / "temporary"), **variables)
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=200)
    assert not list((cwd / "temporary").glob("syncbn*"))
    return done


def said(done):
    return [line for line in done.stderr.splitlines() if line.startswith("syncbn")]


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


@pytest.mark.parametrize("target", [["folder/script.py"], ["-m", "folder.script"], ["folder"]])
def test_a_script_sees_what_it_would_under_python(tmp_path, target):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/syncbn.py").write_text("")
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("WHOSE = 'the environment'")
    for name in ("script.py", "__main__.py"):
        (tmp_path / "folder" / name).write_text(
            "import importlib.util, json, sitecustomize, sys\n"
            "loaded = sorted({'numpy', 'torch', 'syncbn'} & sys.modules.keys())\n"
            "flags = sys.flags.optimize, sys.warnoptions, sys.stdout.write_through\n"
            "ours = importlib.util.find_spec('syncbn').origin\n"
            "print(json.dumps([__name__, __file__, sys.argv, sys.path, loaded, flags, ours, sitecustomize.WHOSE]))\n"
            "sys.exit(7)"
        )
    python, arguments = [sys.executable, "-u", "-O", "-Wdefault"], ["--fuse", "-h", "-m", "--", "--vers", "a b", ""]
    expected = run(*python, *target, *arguments, cwd=tmp_path, PYTHONPATH="site")
    done = run(*python, "-m", "syncbn", "run", *target, *arguments, cwd=tmp_path, PYTHONPATH="site")
    assert (done.returncode, json.loads(done.stdout)) == (7, json.loads(expected.stdout))
    assert len(done.stderr.splitlines()) == 1 and done.stderr.startswith(NOTHING)


@pytest.mark.parametrize(
    ("variables", "is_first"),
    [
        ({"RANK": "1"}, False),
        ({"RANK": "0", "SLURM_PROCID": "1"}, True),
        ({"HOROVOD_RANK": "2"}, False),
        ({"BYTEPS_LOCAL_RANK": "0", "DMLC_WORKER_ID": "1"}, False),
    ],
)
def test_only_rank_0_says_that_nothing_was_taken_over(tmp_path, variables, is_first):
    (tmp_path / "script.py").write_text("import subprocess, sys; subprocess.run([sys.executable, '-c', ''])")
    assert run(SYNCBN, "run", "script.py", cwd=tmp_path, **variables).stderr.count(NOTHING) == is_first


def test_a_failure_ends_with_its_own_traceback(tmp_path):
    (tmp_path / "script.py").write_text("1 / 0")
    done, expected = (run(*command, "script.py", cwd=tmp_path) for command in ([SYNCBN, "run"], [sys.executable]))
    assert (done.returncode, done.stderr) == (1, expected.stderr)


def test_a_python_without_syncbn_starts_as_ever(tmp_path):
    other = os.path.join(sys.base_prefix, "bin", "python3")
    (tmp_path / "script.py").write_text(f"import subprocess; subprocess.run([{other!r}, '-c', 'print(1)'], check=True)")
    done = run(SYNCBN, "run", "script.py", cwd=tmp_path, RANK="1")
    assert (done.returncode, done.stdout, done.stderr) == (0, "1\n", "")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ([SYNCBN, "run", "trian.py"], "there is no script 'trian.py'"),
        ([SYNCBN, "run", "--fuse"], "required: script"),
        ([SYNCBN, "run", "-m", "trian"], "No module named trian"),
        ([sys.executable, "-E", "-m", "syncbn", "run", "-m", "this"], "started with -E, -I or -S"),
    ],
)
def test_mistakes(tmp_path, command, message):
    done = run(*command, cwd=tmp_path)
    assert done.returncode and message in done.stderr and "Traceback" not in done.stderr and not done.stdout

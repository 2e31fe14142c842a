"""`syncbn run`, on scripts that know nothing of it. tests/install runs whole jobs."""

import json
import os
import sys

import pytest

from tests.rig.command import SYNCBN, run

NOTHING = "syncbn: saw no training step"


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
def test_only_rank_0_says_that_nothing_was_trained(tmp_path, variables, is_first):
    (tmp_path / "script.py").write_text("import subprocess, sys; subprocess.run([sys.executable, '-c', ''])")
    assert run(SYNCBN, "run", "script.py", cwd=tmp_path, **variables).stderr.count(NOTHING) == is_first


def test_a_module_beside_the_script_is_not_hidden_by_one_that_we_load(tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/json.py").write_text("WHOSE = 'mine'")
    (tmp_path / "folder/script.py").write_text("import json, sys; print(json.WHOSE, *sorted(sys.modules))")
    done, expected = (
        run(*command, "folder/script.py", cwd=tmp_path) for command in ([SYNCBN, "run"], [sys.executable])
    )
    assert done.stdout.startswith("mine")
    assert set(done.stdout.split()) - set(expected.stdout.split()) <= {"atexit", "sitecustomize"}


def test_pythons_x_options_come_through(tmp_path):
    (tmp_path / "script.py").write_text("import sys; print(sys.pycache_prefix, sys._xoptions)")
    python = sys.executable, "-X", f"pycache_prefix={tmp_path}", "-Xutf8", "-Xmine"
    done, expected = (run(*python, *ours, "script.py", cwd=tmp_path) for ours in (["-m", "syncbn", "run"], []))
    assert done.stdout.split()[0] == str(tmp_path) and sorted(done.stdout) == sorted(expected.stdout)


@pytest.mark.parametrize("argument", ["--local-rank=1", "--local_rank=1"])
def test_the_script_gets_the_argument_that_old_launchers_put_first(tmp_path, argument):
    (tmp_path / "script.py").write_text("import sys; print(*sys.argv[1:])")
    done = run(sys.executable, "-m", "syncbn", argument, "run", "--fuse", "script.py", "--lr", "1", cwd=tmp_path)
    assert done.stdout == f"{argument} --lr 1\n", done.stderr


def test_a_worker_that_gets_only_pythons_variables_has_the_patch_and_its_options(tmp_path):
    (tmp_path / "worker.py").write_text("import torch; print(torch.nn.SyncBatchNorm(1)._syncbn.fusion is not None)")
    (tmp_path / "script.py").write_text(
        "import os, subprocess, sys\n"
        "exported = {name: value for name, value in os.environ.items() if name.startswith('PYTHON')}\n"
        "subprocess.run([sys.executable, 'worker.py'], env=exported)"
    )
    done = run(SYNCBN, "run", "--fuse", "script.py", cwd=tmp_path, RANK="1")
    assert (done.stdout, done.stderr) == ("True\n", "")


def test_a_project_with_a_syncbn_of_its_own_starts_us_by_our_other_name(tmp_path):
    (tmp_path / "syncbn.py").write_text("WHOSE = 'mine'")
    (tmp_path / "script.py").write_text("import syncbn; print(syncbn.WHOSE)")
    assert run(sys.executable, "-m", "syncbn_adapters", "run", "script.py", cwd=tmp_path).stdout == "mine\n"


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


@pytest.mark.parametrize("ending", ["SIGTERM", "SIGKILL"])
def test_a_signal_leaves_no_file_behind(tmp_path, ending):
    (tmp_path / "script.py").write_text(f"import os, signal; os.kill(os.getpid(), signal.{ending})")
    assert run(SYNCBN, "run", "script.py", cwd=tmp_path).returncode < 0
    assert not list((tmp_path / "temporary").iterdir())

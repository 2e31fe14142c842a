"""The package as users get it: from a wheel, from a git URL, and with no compiler."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.rig.cluster import ROOT, clean_environment
from tests.rig.torchrun import torchrun

QUICKLY = {"SYNCBN_CFLAGS": "-Og"}  # the runtimes' tests have a wheel with the usual flags


def run(*command, cwd, **variables):
    result = subprocess.run(command, cwd=cwd, env=clean_environment(**variables), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture
def source(tmp_path):
    """A git repository of the working tree, without anything built."""
    copy = tmp_path / "source"
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout.splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Test"]):
        run("git", *command, cwd=copy)
    return copy


def install(requirement, folder, **variables):
    """Into a fresh environment that borrows only our dependencies: a .pth line does not bring the editable install."""
    environment = folder / "environment"
    venv.create(environment)
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin/python"]
    run(*pip, "install", "--no-deps", "--no-cache-dir", requirement, cwd=folder, **variables)
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib") + os.linesep)
    where = run(environment / "bin/python", "-c", "import syncbn_adapters as a; print(a.__file__)", cwd=folder).stdout
    assert where.startswith(str(packages))
    assert all((packages / name / "py.typed").exists() for name in ("syncbn", "syncbn_core", "syncbn_adapters"))
    script = "import syncbn, torch; layer = torch.nn.SyncBatchNorm(1); layer(torch.randn(2, 1)).sum().backward()\n"
    script += "syncbn.fuse; print(syncbn.__file__)"
    (folder / "script.py").write_text(script)
    done = run(environment / "bin/syncbn", "run", "script.py", cwd=folder)
    assert done.stdout.startswith(str(packages)) and "1 layer trains alone" in done.stderr
    return environment / "bin/syncbn"


def check_on_two_ranks(syncbn):
    """Its kernels and transport, and what it warned of. `check` itself compares a step with float64."""
    [(code, output, errors)] = torchrun("--no-python", str(syncbn), "check", "--json")
    assert code == 0, errors
    report = json.loads(output)
    assert report["ok"] and report["groups"] == [[0, 1]]
    return report["kernels"], report["transport"], errors


@pytest.mark.timeout(900)
def test_the_demo_from_a_wheel(source, tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", source, cwd=tmp_path, **QUICKLY)
    (wheel,) = tmp_path.glob("syncbn-*-cp39-abi3-*.whl")
    report = json.loads(run(install(wheel, tmp_path), "demo", "--json", cwd=tmp_path).stdout)
    accuracy = report["accuracy"]
    assert accuracy["global"] >= max(0.88, accuracy["unsynced"] + 0.10) and accuracy["node"] > accuracy["unsynced"]
    assert set(report["kernels"].values()) == {"native"}
    two_levels = "shared memory + torch_distributed"
    assert report["transport"] == {"unsynced": "none", "node": "shared memory", "global": two_levels}
    assert (tmp_path / report["plot"]).read_bytes().startswith(b"\x89PNG")


def test_from_a_git_url(source, tmp_path):
    syncbn = install(f"git+{source.as_uri()}", tmp_path, **QUICKLY)
    assert check_on_two_ranks(syncbn)[:2] == ("native", "shared memory")


def test_with_no_compiler(source, tmp_path):
    kernels, transport, errors = check_on_two_ranks(install(source, tmp_path, CC="false"))
    assert (kernels, transport) == ("aten", "torch_distributed") and "slower CPU kernels" in errors

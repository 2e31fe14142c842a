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
    assert (packages / "syncbn_core/py.typed").exists() and (packages / "syncbn_adapters/py.typed").exists()
    return environment / "bin/syncbn"


def assert_demo_runs(syncbn, folder, kernels, node_transport):
    report = json.loads(run(syncbn, "demo", "--json", cwd=folder).stdout)
    assert report["accuracy"]["global"] >= max(0.88, report["accuracy"]["unsynced"] + 0.10)
    assert (report["kernels"]["node"], report["transport"]["node"]) == (kernels, node_transport)


def test_from_a_wheel(source, tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", source, cwd=tmp_path)
    (wheel,) = tmp_path.glob("syncbn-*-cp39-abi3-*.whl")
    assert_demo_runs(install(wheel, tmp_path), tmp_path, "native", "shared memory")


def test_from_a_git_url(source, tmp_path):
    assert_demo_runs(install(f"git+{source.as_uri()}", tmp_path), tmp_path, "native", "shared memory")


def test_with_no_compiler(source, tmp_path):
    syncbn = install(source, tmp_path, CC="false")
    assert "slower CPU kernels" in run(syncbn, "check", cwd=tmp_path).stderr
    assert_demo_runs(syncbn, tmp_path, "aten", "torch_distributed")

"""Whole jobs, from the launcher's command line to a clean exit."""

import contextlib
import json
import re
import sys

import pytest

from tests.rig.bench import check_report
from tests.rig.cluster import ROOT
from tests.rig.command import SYNCBN
from tests.runtimes.launched.job import module_command, run_command, run_job


def runtime_of(driver):
    return driver.ADAPTER.split(".")[-1]


@pytest.mark.parametrize(
    ("flag", "scope"),
    [  # the one that is the default would pass even if it did not come through
        pytest.param("1", "global", marks=[pytest.mark.full_only("horovod"), pytest.mark.full_only("horovod-mpi")]),
        pytest.param("0", "node", marks=pytest.mark.full_only("byteps")),
    ],
)
def test_the_flag_comes_through_the_launcher_and_mistakes_are_named(driver, tmp_path, flag, scope):
    command = module_command("tests.runtimes.launched.script_job", driver.__name__, "2+2", scope)
    run_job(driver, "2+2", command, tmp_path, BYTEPS_SYNC_BN_GLOBAL=flag)
    assert len(list(tmp_path.glob("passed.*"))) == 4


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param("1+1", marks=pytest.mark.full_only("horovod-mpi")),
        pytest.param("2", marks=[pytest.mark.full_only("horovod"), pytest.mark.full_only("byteps")]),
    ],
)
def test_a_rank_can_exit_after_its_time_limit(driver, tmp_path, layout):
    with contextlib.suppress(AssertionError):  # the job as a whole may well fail
        run_job(driver, layout, module_command("tests.runtimes.launched.stuck_job", driver.__name__), tmp_path)
    assert (tmp_path / "gave up").exists() and not (tmp_path / "did not exit").exists()


@pytest.mark.full_only("horovod-mpi")
def test_a_script_for_the_runtimes_own_layer_runs_unchanged(driver, tmp_path):
    run_job(driver, "2+2", [SYNCBN, "run", "--fuse", "-m", "tests.cli.unchanged", runtime_of(driver)], tmp_path)
    assert len(list(tmp_path.glob("rank*.pt"))) == 4


def test_a_script_with_plain_norms_is_converted_by_its_optimizer(driver, tmp_path):
    assert "syncbn" not in (ROOT / "tests/cli/plain.py").read_text()
    command = [SYNCBN, "run", "--convert", "--report", "-m", "tests.cli.plain", runtime_of(driver)]
    run_job(driver, "1+1", command, tmp_path)
    assert len(list(tmp_path.glob("passed.*"))) == 2


@pytest.mark.full_only("horovod-mpi")
def test_the_example_learns(driver, tmp_path):
    example = [sys.executable, str(ROOT / "examples" / f"{runtime_of(driver)}_train.py")]
    output = run_job(driver, "1+1", example, tmp_path)
    assert float(re.search(r"accuracy (\S+)", output)[1]) > 0.9


def only_report(output):
    output = re.sub(r"(?m)^\[\d+\]<stdout>:", "", output)  # horovodrun's prefix
    report, end = json.JSONDecoder().raw_decode(output, output.index("{"))
    assert '"ok"' not in output[end:]
    return report


@pytest.mark.full_only("horovod-mpi")
def test_syncbn_bench(driver, tmp_path):
    report = only_report(run_job(driver, "2", [sys.executable, "-m", "tests.rig.bench", "--json"], tmp_path))
    assert report["runtime"] == runtime_of(driver)
    check_report(report, "shared memory")


@pytest.mark.full_only("horovod")
def test_syncbn_check(driver, tmp_path):
    report = only_report(run_job(driver, "2+2", [SYNCBN, "check", "--json"], tmp_path))
    nodes = driver.nodes("2+2")
    assert report["ok"] is True and report["runtime"] == runtime_of(driver)
    assert len(report["nodes"]) == 2
    if runtime_of(driver) == "byteps":
        assert report["groups"] == [[rank for rank in range(4) if nodes[rank] == node] for node in range(2)]
        assert (report["scope"], report["transport"]) == ("node", "shared memory")
    else:
        assert (report["groups"], report["transport"]) == ([[0, 1, 2, 3]], "shared memory + horovod")
    assert report["kernels"] == "native"


def test_a_missing_runtime_says_how_to_get_it(driver, tmp_path):
    runtime = runtime_of(driver)
    script = f"""
import sys
sys.modules["{runtime}"] = None
try:
    import {driver.ADAPTER}
except ImportError as error:
    print(error)
"""
    output = run_command([sys.executable, "-c", script], tmp_path)
    assert f"pip install --no-build-isolation {runtime}" in output and f"docs/{runtime}.md" in output

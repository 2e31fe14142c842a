"""What `syncbn run` says about a job: its first line, and `--report`."""

import re
import signal
import subprocess
import sys

import pytest

from tests.rig.cluster import ROOT, clean_environment
from tests.rig.command import SYNCBN, run, said

POOLED = "3 layers pool 2 ranks over shared memory"


def two_ranks(folder, options, norms, ending="clean", **variables):
    """Each rank's result. No launcher ends the one when the other fails."""
    variables.update(STORE=(folder / "store").as_uri(), WORLD_SIZE="2", CUDA_VISIBLE_DEVICES="")
    command = [SYNCBN, "run", *options.split(), ROOT / "tests/cli/endings.py", norms, ending]
    ranks = [
        subprocess.Popen(command, env=clean_environment(RANK=str(rank), **variables), stderr=subprocess.PIPE, text=True)
        for rank in range(2)
    ]
    try:
        errors = [rank.communicate(timeout=100)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    return [subprocess.CompletedProcess(command, rank.returncode, None, text) for rank, text in zip(ranks, errors)]


@pytest.mark.parametrize(
    ("options", "norms", "variables", "line"),
    [
        (
            "--fuse",
            "ssp",
            {},
            "2 layers pool 2 ranks over shared memory; 1 of 2 joined an activation; 1 plain norm trains alone. "
            "To synchronise plain norms, add --convert after `run`.",
        ),
        (
            "--convert",
            "psp",
            {"SYNCBN_TRANSPORT": "runtime"},
            "3 layers pool 2 ranks over torch_distributed; no plain norm trains alone.",
        ),
        (
            "",
            "ppp",
            {},
            "nothing is synchronised: 3 plain norms train alone. *add --convert*",
        ),
        ("--fuse", "sss", {"BYTEPS_SKIP_SYNC_BN": "1"}, "nothing is synchronised: 3 layers train alone*Unset that*"),
        ("--fuse", "sss", {"SYNCBN_SCOPE": "1"}, "nothing is synchronised: 3 layers train alone*SYNCBN_SCOPE=global."),
    ],
    ids=["a plain norm is left", "convert", "all are plain", "skipped", "scope of one"],
)
def test_the_first_line_says_what_the_first_step_did(tmp_path, options, norms, variables, line):
    first, second = two_ranks(tmp_path, options, norms, **variables)
    assert (first.returncode, second.returncode, said(second)) == (0, 0, []), first.stderr + second.stderr
    [ours] = said(first)
    assert re.fullmatch(re.escape(f"syncbn: {line}").replace(r"\*", ".*"), ours)
    assert first.stderr.index(ours) < first.stderr.index("step 1") and first.stderr.endswith("step 4\n")


def test_the_report_has_each_layer_the_memory_and_the_time(tmp_path):
    first, second = two_ranks(tmp_path, "--fuse --report", "ssp", "apart")
    assert first.returncode == 0 and "syncbn" not in second.stderr, first.stderr
    assert "step 4\nsyncbn report of rank 0, at step 4\n" in first.stderr
    rows = {cells[0]: cells[1:] for line in first.stderr.splitlines() for cells in [re.split("  +", line)]}
    assert rows["0"][:5] == ["0, 1", "shared memory", "native", "silu", "silu"] and rows["2"][3:5] == ["-", "linear"]
    assert all(float(time) > 0 for name in "02" for time in rows[name][6:8])
    assert rows["4"][-1].startswith("no: it has not been converted")
    assert "Memory: fusing spared 0.4 MB" in first.stderr  # the SiLU's input
    step, waited, computed = map(float, re.findall(r"([\d.]+) ms", first.stderr.split("Time:")[1])[:3])
    assert 0 < waited + computed < step


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("error", 1),
        ("error at once", 1),
        ("SIGINT", -signal.SIGINT),
        ("SIGKILL", -signal.SIGKILL),
        ("peer leaves", 1),
    ],
)
def test_the_report_comes_however_the_job_ends(tmp_path, ending, status):
    first, _ = two_ranks(tmp_path, "--convert --report", "ppp", ending)
    assert first.returncode == status, first.stderr
    script, report = first.stderr.split("syncbn report of rank 0")
    assert ("Traceback" in script) == (ending != "SIGKILL") and "Traceback" not in report
    assert POOLED in report and "Memory: nothing was spared" in report


def test_a_script_with_no_optimizer_is_told_as_it_ends(tmp_path):
    code = "import torch; model = torch.nn.BatchNorm1d(1); model(torch.randn(2, 1)).sum().backward()"
    (tmp_path / "script.py").write_text(code)
    done = run(sys.executable, "-m", "syncbn", "run", "script.py", cwd=tmp_path)
    assert done.stderr.splitlines() == said(done) and "1 plain norm trains alone" in done.stderr

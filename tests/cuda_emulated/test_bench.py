"""`syncbn bench` on CUDA."""

import pytest

from syncbn_adapters._cli import bench
from tests.rig.bench import briefly, check_report


@pytest.mark.layout("2")
def test_it_runs_and_says_what_it_used(job):
    with briefly():
        _, report = bench.measure(job.api, job.device)
    check_report(report, "mailbox")
    assert report["hardware"] == "emulated" and "float16" in report["rows"][-1]["work"]

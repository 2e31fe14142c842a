"""An elastic job under `horovodrun`, from three ranks to two."""

import json

import pytest

from tests.runtimes.horovod.driver import HOROVODRUN
from tests.runtimes.launched.job import ISOLATE, module_command, run_command


@pytest.mark.parametrize(
    ("variables", "first_transport", "first_error"),
    [
        # Horovod drops a failed rank's whole host, so one node is made of two hosts.
        pytest.param({"SYNCBN_NODE": "one"}, "shared memory", "died, exited or gave up", marks=pytest.mark.full_only),
        ({}, "shared memory + horovod", "in layer '"),
    ],
    ids=["shared memory", "horovod"],
)
def test_a_job_loses_a_rank_and_keeps_matching_one_process(tmp_path, variables, first_transport, first_error):
    hosts = tmp_path / "hosts"
    hosts.write_text("#!/bin/sh\necho localhost:2\necho 127.0.0.1:1\n")
    hosts.chmod(0o755)
    elastic = ["-np", "3", "--min-np", "2", "--network-interface", "lo", "--host-discovery-script", str(hosts)]
    elastic += ["--gloo-timeout-seconds", "10"]  # a survivor may sit out this time before it resets
    rank = module_command("tests.runtimes.horovod.elastic_job")
    run_command([ISOLATE, *HOROVODRUN, *elastic, *rank], tmp_path, **variables)

    reports = [json.loads((tmp_path / f"report.{rank}").read_text()) for rank in range(2)]
    for report in reports:
        assert report["sizes"] == [3, 3, 3, 2, 2, 2, 2, 2, 2]
        assert report["set-ups"] == 3
        assert report["transports"] == [first_transport, "shared memory", "shared memory"]
        assert len(report["errors"]) == 2 and first_error in report["errors"][0]
    assert "rank 0 died, exited or gave up while rank 1 waited in layer '3'" in reports[1]["errors"][1]

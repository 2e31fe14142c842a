"""What a small step costs the host. Counts, unlike times, are the same here as on a GPU."""

import pytest

from tests.cuda_emulated.host_cost import measure

pytestmark = pytest.mark.layout("2")  # between nodes a message is copied too


def test_the_counts_cover_both_passes_and_leave_out_the_stand_ins(job):
    totals, functions = measure(job, "usual")
    assert 0 < totals["calls of our Python functions"] < totals["calls of any Python function"]
    assert {"forward", "backward"} <= {name.split(": ")[1] for name in functions}
    assert not any(name.startswith("emulation") for name in functions)


def test_the_usual_step(job):
    totals, _ = measure(job, "usual")
    assert totals["calls of our Python functions"] <= 36
    assert totals["launches"] == totals["launches of our kernels"] == 6
    assert totals["device allocations"] == len(["y", "statistics", "dx", "dweight", "dbias"])


def test_a_step_with_all_extras(job):
    totals, _ = measure(job, "with an activation, a mask and a residual")
    assert totals["launches"] == totals["launches of our kernels"] == 6


def test_a_fused_step(job):
    totals, _ = measure(job, "a fused norm and SiLU")
    assert totals["calls of our Python functions"] <= 65
    assert totals["launches"] == 7

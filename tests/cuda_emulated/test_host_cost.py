"""The benchmark counts the step, and nothing of the emulation."""

from tests.cuda_emulated.host_cost import measure


def test_the_counts_cover_both_passes_and_leave_out_the_stand_ins(job):
    totals, functions = measure(job)
    assert 0 < totals["calls of our Python functions"] < totals["calls of any Python function"]
    assert 0 < totals["launches of our kernels"] <= totals["launches"] and totals["device allocations"] >= 2
    assert {"forward", "backward"} <= {name.split(": ")[1] for name in functions}
    assert not any(name.startswith("emulation") for name in functions)


def test_a_step_allocates_its_results_and_one_buffer_each_way(job):
    totals, _ = measure(job)
    assert totals["device allocations"] == len(["y", "dx", "dweight", "dbias"]) + 2

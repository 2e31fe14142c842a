"""What needs processes of its own: the MPI jobs of mpi_job.py, the example, and imports."""

import functools
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]

ON_FOUR_RANKS = (
    "unequal_batches_and_mean_1e4",
    "half_precision",
    "an_empty_rank",
    "bad_batches_spare_the_statistics",
    "scopes_and_flags",
    "a_node_runs_ahead_of_the_other",
    "one_rank_predicts_alone",
    "parallel_branches_of_one_width",
    "one_layer_in_several_branches",
    "two_forward_passes_in_flight",
    "static_shape_is_refused_rather_than_paired_wrongly",
    "copies_with_one_name_in_parallel_branches",
    "a_message_too_large_to_be_sent_eagerly",
    "faults_in_the_set_up",
    "numpy_interface",
    "exit_with_operators_pending",
)
FAULTS = ("different_layers", "different_widths", "a_skipped_backward_pass_times_out", "a_rank_misses_the_set_up")


def run(*command):
    # A job that hangs must still give a result, or each test that shares it would start it again.
    return subprocess.run(["timeout", "120", *command], cwd=ROOT, capture_output=True, text=True)


@functools.cache
def mpiexec(ranks, *arguments):
    return run(Path(sys.executable).with_name("mpiexec"), "-n", str(ranks), sys.executable, "-m", "mpi4py", *arguments)


def assert_passed(check, ranks, checks):
    result = mpiexec(ranks, "-m", "tests.runtimes.mxnet.mpi_job", *checks)
    assert result.stdout.count(f"passed {check}\n") == ranks and result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("check", ON_FOUR_RANKS)
def test_on_four_ranks(check):
    assert_passed(check, 4, ON_FOUR_RANKS)  # one job for all, since starting it is most of the cost


@pytest.mark.parametrize("check", FAULTS)
def test_a_fault_names_the_layer(check):
    assert_passed(check, 2, [check])


def test_files_of_the_first_release_open_and_train_on():
    result = mpiexec(4, "-m", "tests.runtimes.mxnet.stored_job")
    assert result.stdout.count("trained on") == 4 and result.returncode == 0, result.stdout + result.stderr


def test_the_example_learns():
    result = mpiexec(2, "examples/mxnet_train.py")
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.split("accuracy")[1]) > 0.9


def test_importing_starts_no_mpi_and_loads_no_other_framework():
    code = "import sys, syncbn_adapters.mxnet; print(sorted({'torch', 'jax', 'mpi4py'} & set(sys.modules)))"
    assert run(sys.executable, "-c", code).stdout == "[]\n"


def test_a_missing_mxnet():
    result = run(sys.executable, "-c", "import sys; sys.modules['mxnet'] = None; import syncbn_adapters.mxnet")
    assert (
        "ImportError: syncbn_adapters.mxnet needs MXNet; install it with: pip install 'syncbn[mxnet]'" in result.stderr
    )


def test_a_fork_straight_after_backward():
    code = """
import multiprocessing, mxnet as mx
from syncbn_adapters.mxnet import SyncBatchNorm
network = mx.gluon.nn.Sequential()
network.add(*(SyncBatchNorm(64) for _ in range(8)))
network.initialize()
with mx.autograd.record():
    y = network(mx.nd.random.normal(shape=(64, 64, 32)))
y.backward()
with multiprocessing.Pool(1) as pool:
    print(pool.map(abs, [-1]))
"""
    assert run(sys.executable, "-c", code).stdout == "[1]\n"

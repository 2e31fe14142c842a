"""The rig's driver for a plugin over mpi4py, under MPICH's `mpiexec`."""

import sys
from pathlib import Path

from tests.rig.torch_driver import nodes
from tests.runtimes.launched.job import ISOLATE

ADAPTER = "tests.runtimes.mpi.glue"
LAYOUTS = ["2+2"]
MOVES_BYTES_ONLY = True
MPIEXEC = str(Path(sys.executable).with_name("mpiexec"))


def launch(layout, worker):
    placed = nodes(layout)
    # Without the second, a waiting rank spins on a core that its peers need.
    variables = {"TEST_NODES": " ".join(map(str, placed)), "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1"}
    return [([ISOLATE, MPIEXEC, "-n", str(len(placed)), *worker], variables)]


def start(folder):
    from mpi4py import MPI

    return MPI.COMM_WORLD.rank


def distribute(model, optimizer):
    from mpi4py import MPI

    def average_gradients(*_):
        for parameter in model.parameters():
            MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, parameter.grad.numpy())
            parameter.grad /= MPI.COMM_WORLD.size

    optimizer.register_step_pre_hook(average_gradients)
    return model, optimizer

"""Train a hybridized Gluon classifier, with batch norm synchronised over all MPI processes.

    mpiexec -n 2 python -m mpi4py examples/mxnet_train.py

Each process sees images of one class, so its own statistics would erase what tells the classes apart.
`-m mpi4py` ends the whole job if one process raises.
"""

from __future__ import annotations

from typing import Any

import mxnet as mx
import numpy as np
from mpi4py import MPI
from mxnet import autograd, gluon

from syncbn_adapters.mxnet import SyncBatchNorm

PER_PROCESS = 4


def make_batch(rng: np.random.Generator, labels: Any) -> tuple[Any, Any]:
    images = rng.normal(size=(len(labels), 1, 8, 8)) + labels[:, None, None, None]
    return mx.nd.array(images), mx.nd.array(labels)


def sum_gradients(net: gluon.Block) -> None:
    for parameter in net.collect_params().values():
        if parameter.grad_req != "null":
            gradient = parameter.grad().asnumpy()
            MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, gradient)
            parameter.grad()[:] = gradient


def main() -> None:
    rank, size = MPI.COMM_WORLD.Get_rank(), MPI.COMM_WORLD.Get_size()
    mx.random.seed(0)  # the same initial weights in every process
    net = gluon.nn.HybridSequential()
    net.add(
        gluon.nn.Conv2D(8, 3, use_bias=False),
        SyncBatchNorm(scope="global"),
        gluon.nn.Activation("relu"),
        gluon.nn.GlobalAvgPool2D(),
        gluon.nn.Dense(2),
    )
    net.initialize(mx.init.Xavier())
    net.hybridize()
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.2})
    cross_entropy = gluon.loss.SoftmaxCrossEntropyLoss()
    rng = np.random.default_rng(rank)
    all_labels = np.arange(PER_PROCESS * size) * 2 // (PER_PROCESS * size)

    for index in range(60):
        images, labels = make_batch(rng, np.split(all_labels, size)[rank])
        with autograd.record():
            loss = cross_entropy(net(images), labels)
        loss.backward()
        sum_gradients(net)
        trainer.step(len(all_labels))
        if rank == 0 and index % 20 == 0:
            print(f"step {index}: loss {loss.mean().asscalar():.3f}")

    if rank == 0:  # prediction exchanges nothing, so one process may do it alone
        images, labels = make_batch(rng, np.arange(256) % 2)
        print(f"accuracy {(net(images).argmax(1) == labels).mean().asscalar():.3f}")


if __name__ == "__main__":
    main()

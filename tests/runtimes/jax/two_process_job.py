"""One of two processes with two devices each. usage: python -m tests.runtimes.jax.two_process_job PORT PROCESS"""

import contextlib
import os
import sys
import warnings
from unittest import mock

import jax
import numpy as np
import pytest
from flax import nnx
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from syncbn_adapters.jax import SyncBatchNorm, axis_index_groups
from syncbn_core import SyncError
from tests.runtimes.jax import cases
from tests.runtimes.numpy_oracle import TOLERANCE, TOLERANCE_AT_LARGE_MEAN, assert_close

BY_PROCESS = [[0, 1], [2, 3]]


def spread(arrays, mesh, spec):
    """Each process supplies the shards of its own devices."""
    sharding = NamedSharding(mesh, spec)
    return jax.tree.map(lambda array: jax.make_array_from_callback(array.shape, sharding, array.__getitem__), arrays)


def check_function(mesh):
    for groups in (None, BY_PROCESS, [[0, 2], [1, 3]]):
        run = cases.with_shard_map(cases.forward_and_backward(axis_index_groups=groups))
        for mean, tolerance in ((0, TOLERANCE["float32"]), (1e4, TOLERANCE_AT_LARGE_MEAN)):
            batch = cases.make_batch(cases.UNEQUAL, mean=mean)
            results = process_allgather(run(spread(batch, mesh, P("data"))), tiled=True)
            cases.check(results, batch, groups or cases.EVERYONE, tolerance=tolerance)


def check_running_statistics_with_an_empty_process(mesh):
    batch = cases.make_batch((0, 0, 3, 6))
    layer = SyncBatchNorm(cases.WIDTH, momentum=0.75, axis_name="data", rngs=nnx.Rngs(0))
    nnx.update(layer, spread(jax.tree.map(np.asarray, nnx.state(layer)), mesh, P()))
    step = nnx.shard_map(
        lambda layer, x, mask: layer(x, mask=mask), mesh=mesh, in_specs=(P(), P("data"), P("data")), out_specs=P("data")
    )
    nnx.jit(step)(layer, *spread((batch.x, batch.mask[..., None]), mesh, P("data")))
    assert_close(layer.mean[...], 0.25 * cases.expect(batch).mean)
    assert_close(layer.var[...], 0.75 + 0.25 * cases.expect(batch).var)


def check_scopes(mesh, process):
    assert axis_index_groups(mesh) is None  # one host name
    os.environ["SYNCBN_NODE"] = f"node{process}"
    assert axis_index_groups(mesh) is None
    with mock.patch.dict(os.environ, SYNCBN_SCOPE="node"), warnings.catch_warnings():
        warnings.simplefilter("error")
        assert axis_index_groups(mesh) == BY_PROCESS
    with (
        mock.patch.dict(os.environ, SYNCBN_SCOPE=["", "3"][process]),
        pytest.raises(SyncError, match=r"global in process 0 but 3 in process 1.*SYNCBN_SCOPE"),
    ):
        axis_index_groups(mesh)

    devices = np.array(jax.devices())
    with pytest.warns(UserWarning, match="nothing is synchronised") if process == 0 else contextlib.nullcontext():
        assert axis_index_groups(list(devices[[0, 2]]), scope="node") == [[0], [1]]
    assert axis_index_groups(list(devices[[0, 2, 1, 3]]), scope="node") == [[0, 2], [1, 3]]
    with mock.patch.object(jax, "devices", lambda: list(devices[[0, 2, 1, 3]])):  # as a pod's may be interleaved
        assert axis_index_groups(jax.devices(), scope="node") == BY_PROCESS
    assert axis_index_groups(jax.local_devices(), scope="node") is None
    with mock.patch.dict(os.environ, BYTEPS_SYNC_BN_GLOBAL="1"):
        assert axis_index_groups(mesh) is None
        with jax.set_mesh(mesh):
            assert axis_index_groups(mesh, scope="node") == BY_PROCESS
    with pytest.raises(ValueError, match=r"groups of \[2, 1\] devices"):
        axis_index_groups(list(devices[:3]), scope="node")
    with (
        mock.patch.dict(os.environ, BYTEPS_SYNC_BN_GLOBAL=str(process)),
        pytest.raises(SyncError, match="node in process 0 but global in process 1"),
    ):
        axis_index_groups(mesh)


def main(port, process):
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, process, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    mesh = Mesh(np.array(jax.devices()), "data")
    check_function(mesh)
    check_running_statistics_with_an_empty_process(mesh)
    check_scopes(mesh, process)
    print("all checks passed")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

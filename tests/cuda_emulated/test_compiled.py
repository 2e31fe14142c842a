"""torch.compile up to the graphs that Inductor would get. Inductor itself needs Triton, and a GPU."""

import functools

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils._pytree import tree_leaves

from tests.rig.oracle import check_step, randomise, unequal_batches


@pytest.mark.sweep("kernels")
def test_the_operators_match_the_oracle(job):
    torch._dynamo.reset()
    layer = randomise(job.layer(activation="relu"))
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    arrange = functools.partial(torch.Tensor.contiguous, memory_format=torch.channels_last)
    for seed in range(2):
        batches = unequal_batches(job, seed=seed, residual=True)
        check_step(job, layer, batches, relu=True, arrange=arrange, call=compiled)


def our_calls(graph):
    """Each call of an operator of ours, bare or inside a wrapper for mutation or effects, with its tensors."""
    for node in graph.nodes:
        for operator in (node.target, *node.args[:2]):
            if isinstance(operator, torch._ops.OpOverload) and operator.namespace.startswith("syncbn"):
                inputs = [given for given in node.all_input_nodes if "token" not in given.name]
                values = tree_leaves([part.meta.get("val") for part in (node, *inputs)])
                yield operator, [value for value in values if isinstance(value, torch.Tensor)]


@pytest.mark.parametrize("affine", [True, False])
def test_no_operator_with_host_tensors_is_left_for_a_cuda_graph_to_capture(job, affine):
    """As under mode="reduce-overhead" or "max-autotune". A replay would skip what such an operator does on the host."""
    calls = []

    def record(module, _):
        calls.extend(our_calls(module.graph))
        return make_boxed_func(module.forward)

    torch._dynamo.reset()
    layer = randomise(job.layer(affine=affine))
    compiled = torch.compile(layer, fullgraph=True, backend=aot_autograd(fw_compiler=record, bw_compiler=record))
    check_step(job, layer, unequal_batches(job), call=compiled)
    assert len(calls) >= 2
    with_host_tensors = {operator for operator, tensors in calls if not all(tensor.is_cuda for tensor in tensors)}
    captured = sorted(
        str(operator) for operator in with_host_tensors if torch.Tag.cudagraph_unsafe not in operator.tags
    )
    assert not captured, captured

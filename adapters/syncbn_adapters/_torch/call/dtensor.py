"""DTensor input: the layer runs on local tensors, such that its group sees each value of the logical batch once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from syncbn_core.errors import list_ranks

from ..common import compat
from ..common.checks import is_dtensor
from ..common.inputs import Inputs, Running, kept_for
from ..common.layout import dense_strides, laid_out_like
from .record import CallRecord
from .state import LayerState

if TYPE_CHECKING:  # the import is slow, and old torch lacks it
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Placement


class _Sharing(NamedTuple):
    """How the ranks of a mesh divide the work."""

    placements: Sequence[Placement]  # in which the input is unwrapped
    split: Sequence[int] = ()  # mesh dimensions whose replicas meet in one group, so that each may take only a part
    alone: bool = False  # whether every rank holds all that the group has


class _CheckVersions(torch.autograd.Function):
    """Lets autograd notice a change in place to a DTensor whose local tensor has been saved for backward.

    Such a change leaves the local tensor's version as it was, and would give a wrong gradient without a word.
    """

    @staticmethod
    def forward(ctx: Any, y: Tensor, inputs: list[Tensor | None], checks_output: bool) -> Tensor:
        y = y.detach()  # autograd would refuse an in-place activation on a view
        ctx.save_for_backward(*inputs, y if checks_output else None)
        return y

    @staticmethod
    @compat.never_compiled
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        _ = ctx.saved_tensors  # which checks their versions
        return dy, None, None


def run_on_local_tensors(
    norm: Callable[[CallRecord, Inputs], Tensor], record: CallRecord, inputs: Inputs, is_traced: bool
) -> Tensor:
    """`norm` serves plain tensors."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    state, (x, weight, bias, residual, mask, activation, running, eps, training, _) = record.state, inputs
    assert isinstance(x, DTensor)
    mesh, buffers = x.device_mesh, () if running is None else running[:3]
    _check(state, x, {"mask": mask, "residual": residual}, (weight, bias, *buffers))
    whole = [Replicate()] * mesh.ndim
    if not training and running is not None:
        sharing = _Sharing(x.placements)
    elif not training or is_traced or state.request.settings.skip:  # batch statistics, but no group to share them
        sharing = _Sharing(whole)
    else:
        sharing = _share_within_group(record, x)
    _check_order(state, x, sharing, mask, residual)

    # Replicas divide their shard as a DTensor of its own, which leaves the other mesh dimensions out of it.
    shard = _unwrap(x, sharing.placements)
    longest = max((0, *range(2, x.dim())), key=lambda axis: shard.shape[axis])
    parts = [Shard(longest) if dimension in sharing.split else Replicate() for dimension in range(mesh.ndim)]

    def own_part(local: Tensor, placements: Sequence[Placement]) -> Tensor:
        return _unwrap(DTensor.from_local(local, mesh, whole), placements) if sharing.split else local

    own_x = laid_out_like(shard, own_part(shard, parts)) if sharing.split else shard
    own_mask = own_residual = None
    if mask is not None:
        own_mask = own_part(_unwrap(mask, _without_channels(sharing.placements)), _without_channels(parts))
    if residual is not None:
        own_residual = own_part(_unwrap(residual, sharing.placements), parts)
    divided = [held.is_shard() or part.is_shard() for held, part in zip(sharing.placements, parts)]
    gain, shift = (None if vector is None else _parameter(vector, mesh, divided) for vector in (weight, bias))
    own_running = running and Running._make((*map(local_buffer, buffers), running.momentum))

    record.synced &= not sharing.alone
    record.hidden_by = "it is a DTensor"
    y = norm(record, Inputs(own_x, gain, shift, own_residual, own_mask, activation, own_running, eps, training))

    if sharing.split:
        y = laid_out_like(shard, _unwrap(_wrap(y, shard, mesh, parts), whole))
    y = _wrap(y, x, mesh, sharing.placements).redistribute(placements=x.placements)
    if not y.requires_grad:
        return y
    kept_y, kept_residual = kept_for(inputs, y)
    checked = [x, weight, mask, kept_residual, *(() if training else buffers[:2])]
    ends_in_torchs_relu = not training and activation is not None and activation.name == "relu"  # it keeps its output
    return cast(Tensor, _CheckVersions.apply(y, checked, kept_y is not None or ends_in_torchs_relu))


def _wrap(local: Tensor, like: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> DTensor:
    """Always `redistribute` the result, if only to the same placements.

    An upstream gradient may have others. `from_local` converts it too, but out of sight of second derivatives.
    """
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(local, mesh, placements, shape=like.shape, stride=tuple(dense_strides(like)))


def _unwrap(tensor: Tensor, placements: Sequence[Placement]) -> Tensor:
    return cast("DTensor", tensor).redistribute(placements=placements).to_local()


def _without_channels(placements: Sequence[Any]) -> list[Placement]:
    """The same division for a mask, which lacks axis 1."""
    from torch.distributed.tensor import Shard

    return [Shard(max(placement.dim - 1, 0)) if placement.is_shard() else placement for placement in placements]


def _parameter(vector: Tensor, mesh: DeviceMesh, divided: Sequence[bool]) -> Tensor:
    """Its local values. Backward adds up the ranks' shares of its gradient, along the dimensions that divide the work.

    For a plain parameter too: it is a replica in all but name, and no wrapper would know to do so.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate

    whole = [Replicate()] * mesh.ndim
    replica = cast(DTensor, vector) if is_dtensor(vector) else DTensor.from_local(vector, mesh, whole)
    shares = [Partial() if is_divided else Replicate() for is_divided in divided]
    return replica.redistribute(placements=whole).to_local(grad_placements=shares)


def local_buffer(buffer: Any) -> Any:
    """Its own memory, for the step to move."""
    with torch.no_grad():
        return buffer.to_local() if is_dtensor(buffer) else buffer


def _share_within_group(record: CallRecord, x: DTensor) -> _Sharing:
    state, layer, mesh = record.state, record.state.identity, x.device_mesh
    if not record.synced:
        raise ValueError(
            f"{layer} got a DTensor inside unsynced(), but a DTensor is the batch of all ranks of its mesh; "
            "pass its .to_local(), or call the layer outside the block"
        )
    if state.runtime.name != "torch_distributed":
        raise TypeError(
            f"{layer} got a DTensor, whose ranks {state.runtime.name} does not know; "
            "use syncbn_adapters.torch_distributed, or pass its .to_local()"
        )
    group, grid = state.group(x.device), mesh.mesh.numpy()
    in_group, place = np.isin(grid, group.ranks), cast("Sequence[int]", mesh.get_coordinate())
    sharded = {
        dimension for dimension, held in enumerate(x.placements) if held.is_shard() and grid.shape[dimension] > 1
    }
    is_within_mesh = in_group.sum() == len(group.ranks)
    if is_within_mesh and not sharded:
        return _Sharing(x.placements, alone=True)

    def through_here(dimensions: set[int]) -> Any:
        """Which of the ranks that differ from this one only in these dimensions are in the group."""
        return in_group[tuple(slice(None) if dimension in dimensions else at for dimension, at in enumerate(place))]

    spanned = {dimension for dimension, size in enumerate(grid.shape) if size > 1 and through_here({dimension}).all()}
    is_slice = sharded <= spanned and through_here(spanned).all() and through_here(spanned).size == in_group.sum()
    # A scope that reaches out of the mesh and leaves replicas behind would pool each with different batches.
    if not is_slice or not (in_group.all() or is_within_mesh or state.request.given is not None):
        raise ValueError(
            f"{layer} pools the batches of {list_ranks(group.ranks)}, which cuts through its input, a DTensor with "
            f"placements {x.placements} on {list_ranks(sorted(grid.flatten().tolist()))}. Give it a group that holds "
            "the whole mesh, as with scope='global' or process_group=input.device_mesh."
        )
    return _Sharing(x.placements, sorted(spanned - sharded))


def _check(state: LayerState, x: DTensor, extras: dict[str, Any], vectors: Sequence[Any]) -> None:
    from torch.distributed.tensor import Shard

    layer, mesh = state.identity, x.device_mesh
    if mesh.get_coordinate() is None:
        raise ValueError(f"{layer} got a DTensor whose mesh lacks this rank; call it only on the ranks of that mesh")
    for placement in x.placements:
        if placement.is_replicate() or (type(placement) is Shard and placement.dim != 1):
            continue
        cause = "which is not a plain shard or replica"
        if placement.is_partial():
            cause = "whose values are yet to be reduced"
        elif type(placement) is Shard:
            cause = "which divides the channels"
        raise ValueError(
            f"{layer} got a DTensor with the placement {placement!r}, {cause}; "
            "redistribute() it to Replicate(), or to Shard() of any axis but 1"
        )
    for argument, value in extras.items():
        if value is not None and value.device_mesh != mesh:
            raise ValueError(f"{layer} got {argument}= on {value.device_mesh}; put it on the input's mesh, {mesh}")
    for vector in filter(is_dtensor, vectors):
        if vector.device_mesh != mesh or not all(placement.is_replicate() for placement in vector.placements):
            raise ValueError(
                f"{layer} has a parameter or buffer with placements {vector.placements} on {vector.device_mesh}; "
                f"leave it a plain tensor, or replicate it on the input's mesh, {mesh}"
            )


def _check_order(state: LayerState, x: Any, sharing: _Sharing, mask: Any, residual: Any) -> None:
    """torch cuts a tensor in the order of the mesh but gathers it in that of the ranks, and so would shuffle it."""
    moved = set(sharing.split)
    for tensor in (x, mask, residual):
        if tensor is not None:
            wanted = _without_channels(sharing.placements) if tensor is mask else sharing.placements
            moved.update(dimension for dimension, held in enumerate(tensor.placements) if held != wanted[dimension])
    for dimension in sorted(moved):
        if (np.diff(x.device_mesh.mesh.numpy(), axis=dimension) < 0).any():
            raise ValueError(
                f"{state.identity} has to redistribute a DTensor along dimension {dimension} of its mesh, where the "
                "ranks do not ascend and torch would mix up the shards; build the mesh with ascending ranks"
            )

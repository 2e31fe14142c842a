"""What torch does not publish, and what differs between its versions.

The CPU calls were tried on torch 2.1, 2.6, 2.9, 2.13 and 2.14, and those of the compiler from 2.6 on.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.autograd.function import FunctionCtx
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode
from torch.nn.modules import module as all_modules
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

_Function = TypeVar("_Function", bound=Callable[..., Any])

CPU_LACKS_HALF = torch.__version__ < "2.2"

# ---- Tensors

is_lazy_zero: Callable[[Tensor], bool] = Tensor._is_zerotensor
is_view: Callable[[Tensor], bool] = Tensor._is_view
is_batched: Callable[[Tensor], bool] = torch._C._functorch.is_batchedtensor
is_legacy_batched: Callable[[Tensor], bool] = getattr(torch._C._functorch, "is_legacy_batchedtensor", is_batched)  # 2.1
without_subclass_overrides: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass


def version(tensor: Tensor) -> int:
    """It goes up with each change in place."""
    return tensor._version


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def shares_memory(tensor: Tensor, whole: Tensor) -> bool:
    if is_compiling():  # Dynamo follows views only
        return tensor._base is whole
    return bool(torch._C._is_alias_of(tensor, whole))  # type: ignore[attr-defined]


# ---- Modules


def is_called_as_it_is(module: nn.Module) -> bool:
    """Whether calling it runs its class's `forward` and nothing else."""
    return not (
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or all_modules._global_forward_pre_hooks
        or all_modules._global_forward_hooks
        or all_modules._global_backward_pre_hooks
        or all_modules._global_backward_hooks
        or module._compiled_call_impl is not None
        or "forward" in module.__dict__
        or type(module).__call__ is not nn.Module.__call__
    )


# ---- Tracers and the compiler

CAN_COMPILE = torch.__version__ >= "2.6"  # older versions break the graph around the eager operator
is_compiling: Callable[[], bool] = torch.compiler.is_compiling if CAN_COMPILE else lambda: False
dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
without_dispatch_modes: Callable[[], AbstractContextManager[object]] = _disable_current_modes
is_under_functorch: Callable[[], bool] = torch._C._are_functorch_transforms_active
profiler_state: dict[str, bool] = vars(torch.autograd.profiler)  # has "_is_profiler_enabled"
forward_ad_state: dict[str, int] = vars(forward_ad)  # its "_current_level" is -1 outside forward-mode AD


def is_exporting() -> bool:
    """Not torch's function of this name: some versions of Dynamo take that to be true under torch.compile as well."""
    return bool(getattr(torch.compiler, "_is_exporting_flag", False))  # 2.6 lacks it


def is_recorded_by_make_fx() -> bool:
    return any(isinstance(mode, ProxyTorchDispatchMode) for mode in _get_current_dispatch_mode_stack())


def outside_graphs(function: _Function) -> _Function:
    """As torch.compiler.disable, without importing Dynamo."""
    return cast(_Function, torch._disable_dynamo(function))


def without_the_compiler() -> AbstractContextManager[object]:
    """Compiled functions run eagerly in it. There are none unless Dynamo is loaded."""
    return torch.compiler.set_stance("force_eager") if CAN_COMPILE and "torch._dynamo" in sys.modules else nullcontext()


def never_drop(operator: Any) -> None:
    from torch._higher_order_ops.effects import _EffectType, _register_effectful_op  # not in 2.1

    _register_effectful_op(operator, _EffectType.ORDERED)


# ---- Autograd

NO_BACKWARD = -1
current_backward: Callable[[], int] = torch._C._current_graph_task_id  # the number of the running backward pass
next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr  # autograd numbers its nodes as it makes them

# Quick signs of a checkpoint. A Function's forward switches forward-mode AD off, and the other kind sets hooks.
is_forward_ad_enabled: Callable[[], bool] = torch._C._is_fwd_grad_enabled
saved_tensor_hooks: Callable[[bool], object | None] = getattr(
    torch._C._autograd,
    "_top_saved_tensors_default_hooks",
    lambda _: "unknown",  # 2.6 lacks it
)
_TORCH_CHECKPOINT = vars(torch.utils.checkpoint)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """Function.apply without its Python half, which only serves torch.func and costs a tenth of a small layer."""
    apply: Callable[..., Tensor] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


SHOWS_SAVED_TENSORS = hasattr(torch._C._autograd.SavedTensor, "data")  # from 2.10 on


def can_replace_saved_tensors() -> bool:
    """Not those that are being saved under a checkpoint or the user's hooks."""
    return SHOWS_SAVED_TENSORS and saved_tensor_hooks(True) is None


def saved_as_they_are(node: Any) -> list[tuple[Any, Tensor]]:
    """Each tensor that an autograd node has saved without hooks, after the slot that holds it. No hook is run."""
    try:
        held = [getattr(node, name) for name in _slot_names(node.__class__)]
    except RuntimeError:  # its backward pass has freed them
        return []
    slots = [slot for some in held for slot in (some if isinstance(some, tuple) else (some,)) if slot is not None]
    return [(slot, saved) for slot in slots if slot.unpack_hook is None and (saved := slot.data) is not None]


@functools.cache
def _slot_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def running_node_number() -> int:
    """That of the node which the backward pass has reached. Its final callbacks come after every node."""
    node = torch._C._current_autograd_node()
    return next_node_number() if node is None else int(node._sequence_nr())


def enclosing_checkpoints() -> tuple[list[object], object | None]:
    """The checkpoints that may repeat the caller later, and the one that is repeating it now, if any.

    Each is the object that lasts from its forward pass to its recomputation: the context of an autograd Function,
    which is how every library's reentrant wrapper is built, or the frame of torch's non-reentrant one. Nothing but the
    Python stack leads to them.
    """
    entered: list[object] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        name = frame.f_code.co_name
        if name == "forward" or name == "backward":
            context = _function_context(frame)
            if context is not None and name == "backward":
                return entered, context
            if context is not None:
                entered.append(context)
        elif frame.f_globals is _TORCH_CHECKPOINT:
            if name == "unpack_hook":
                return entered, frame.f_locals.get("frame")
            generator: Any = frame.f_locals.get("gen") if "gen" in frame.f_code.co_varnames else None
            if generator is not None and "new_frame" in generator.gi_frame.f_locals:
                entered.append(generator.gi_frame.f_locals["new_frame"])
        frame = frame.f_back
    return entered, None


def _function_context(frame: FrameType) -> FunctionCtx | None:
    code = frame.f_code
    if not code.co_argcount or code.co_varnames[0] == "self":  # reading a frame's locals is slow
        return None
    first = frame.f_locals.get(code.co_varnames[0])
    return first if isinstance(first, FunctionCtx) else None


# ---- CUDA, tried on a GPU with torch 2.11


def cuda_getters() -> tuple[Callable[[], int], Callable[[int], int]]:
    """Of the current device, and of the address of a device's current stream. The public ones build objects."""
    return torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream


@functools.cache
def has_one_pass_backward() -> bool:
    """Its signature has changed before."""
    arguments = torch.ops.aten.batch_norm_backward_elemt.default._schema.arguments
    return [argument.name for argument in arguments[5:]] == ["sum_dy", "sum_dy_xmu", "count"]


# ---- torch.distributed


def process_groups() -> Any:
    """torch's tables of live groups: `pg_names` and `pg_group_ranks`."""
    return dist.distributed_c10d._world


@functools.cache
def wrap_buffer_broadcasts(block: Callable[[Tensor], AbstractContextManager[object]]) -> None:
    """From now on. DDP has no hook for them, and a hook on its module would change how that is compiled and fused."""
    ddp: Any = nn.parallel.DistributedDataParallel
    original = ddp._sync_buffers

    @functools.wraps(original)
    def sync_buffers(replica: Any) -> None:
        with block(replica.modules_buffers[0]):
            original(replica)

    ddp._sync_buffers = outside_graphs(sync_buffers)


def group_count() -> int:
    """torch names the next group after it, so all ranks must have the same."""
    return int(process_groups().group_count)


def set_group_count(count: int) -> None:
    process_groups().group_count = count


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def bare_allgather(group: Any) -> Callable[[Any, Tensor, Tensor], Any] | None:
    """(group, flat rows, vector) -> work or None: the flat allgather without torch's dozen Python calls around it.

    Those serve tensor subclasses, complex numbers and groups written in Python. None for such a group, and in 2.1.
    """
    options = getattr(torch._C._distributed_c10d, "AllgatherOptions", object)()
    if type(group) is not dist.ProcessGroup or not hasattr(options, "asyncOp"):
        return None
    options.asyncOp = False
    gather = getattr(dist.ProcessGroup, "all_gather_single", None) or dist.ProcessGroup._allgather_base
    return lambda group, rows, vector: gather(group, rows, vector, options)

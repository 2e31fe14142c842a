"""Every name that torch does not publish, and what differs between its versions.

One that a new torch lacks does not break the import: only the feature that uses it fails, and says why.
The CPU calls were tried on torch 2.1, 2.6, 2.9, 2.13 and 2.14, and those of the compiler from 2.6 on.
"""

from __future__ import annotations

import functools
import operator
import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import forward_ad, profiler
from torch.autograd.function import BackwardCFunction

AnyBatchNorm = nn.modules.batchnorm._BatchNorm
AnyInstanceNorm = nn.modules.instancenorm._InstanceNorm
if TYPE_CHECKING:
    BatchNorm1d = nn.BatchNorm1d
    BatchNorm2d = nn.BatchNorm2d
    BatchNorm3d = nn.BatchNorm3d
    TorchSyncBatchNorm = nn.SyncBatchNorm
else:  # not by their public names, to which a script may have assigned classes of its own
    _stock = {cls.__name__: cls for cls in AnyBatchNorm.__subclasses__() if cls.__module__ == AnyBatchNorm.__module__}
    BatchNorm1d, BatchNorm2d, BatchNorm3d = (_stock[f"BatchNorm{rank}d"] for rank in (1, 2, 3))
    TorchSyncBatchNorm = _stock["SyncBatchNorm"]

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _private(path: str, otherwise: Callable[..., Any] | None = None) -> Any:
    """torch's function at this path. Where there is none, `otherwise`, or one that explains itself when called."""

    def missing(*_: object) -> None:
        raise RuntimeError(
            f"this feature of syncbn needs torch.{path}, which torch {torch.__version__} lacks. Upgrade syncbn, or "
            "use an earlier torch."
        )

    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return otherwise or missing


CPU_LACKS_HALF = torch.__version__ < "2.2"

# ---- Tensors

is_lazy_zero: Callable[[Tensor], bool] = _private("Tensor._is_zerotensor")
is_view: Callable[[Tensor], bool] = _private("Tensor._is_view")
is_batched: Callable[[Tensor], bool] = _private("_C._functorch.is_batchedtensor")
is_legacy_batched: Callable[[Tensor], bool] = _private("_C._functorch.is_legacy_batchedtensor", is_batched)  # not 2.1
without_subclass_overrides: Callable[[], Any] = _private("_C.DisableTorchFunctionSubclass")
share_storage: Callable[[Tensor, Tensor], bool] = _private("_C._is_alias_of")


version: Callable[[Tensor], int] = operator.attrgetter("_version")  # it goes up with each change in place
history_of: Callable[[Tensor], tuple[object, ...]] = operator.attrgetter("grad_fn", "requires_grad", "_version")


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def shares_memory(tensor: Tensor, whole: Tensor) -> bool:
    return tensor._base is whole if is_compiling() else share_storage(tensor, whole)  # Dynamo follows views only


_is_shared_lazily: Callable[[Tensor], bool] | None = getattr(torch._C, "_is_cow_tensor", None)  # from 2.3 on


def watch_for_writes(tensor: Tensor) -> bool:
    """Even those that leave its version as it is, as through `.data` or from C++. Returns whether that can be done.

    Its memory is marked as copy-on-write. With no other owner nothing is copied, but the mark goes when anyone asks for
    a pointer to write through. torch forbids that within `at::parallel_for`, so this is not for the host's memory.
    """
    if _is_shared_lazily is None:
        return False
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:  # somebody's own allocator
        return False
    return True


def end_watch_for_writes(tensor: Tensor) -> bool:
    """Whether there may have been one."""
    is_written = not (_is_shared_lazily and _is_shared_lazily(tensor))
    tensor.data_ptr()  # takes the mark away, since not every operator can cope with it
    return is_written


# ---- Modules


class BatchNormOfAnyRank(BatchNorm2d):
    """The base of our layer, with the private methods of torch's that it replaces."""

    def _check_input_dim(self, input: Tensor) -> None:
        """Any rank from two up will do, unless a converted class says otherwise."""

    def _replicate_for_data_parallel(self) -> Any:
        if self.training:
            warnings.warn(
                "nn.DataParallel's replicas are not ranks, so syncbn does not synchronise them. "
                "Use DistributedDataParallel, with one process for each device.",
                stacklevel=2,
            )
        return super()._replicate_for_data_parallel()


NOT_PICKLED = "_compiled_call_impl"  # of a module's attributes
METHOD_OF_TORCHS_SYNC_LAYER = "_check_non_zero_input_channels"  # the one that its subclasses may call
KEYS_OF_WRAPPERS = "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"  # for the module inside


def is_built(module: nn.Module) -> bool:
    """Whether `nn.Module.__init__` has run."""
    return "_modules" in vars(module)


def children_of(module: nn.Module) -> dict[str, Any]:
    """Past any `named_children` of its own."""
    return module._modules


_TENSORS = frozenset({"weight", "bias", "running_mean", "running_var", "num_batches_tracked"})


def tensors_for(layer: Any, x: Tensor) -> tuple[Any, ...]:
    """Weight, bias, mean, variance and counter, once the layer's class has accepted the number of axes of `x`.

    As attributes they would cost a tenth of a small layer's step.
    """
    layer._check_input_dim(x)
    own = layer.__dict__
    if not is_compiling() and _has_usual_attributes(layer.__class__) and own.keys().isdisjoint(_TENSORS):
        try:
            p, b = own["_parameters"], own["_buffers"]
            return p["weight"], p["bias"], b["running_mean"], b["running_var"], b["num_batches_tracked"]
        except KeyError:  # a frozen weight may have become a buffer
            pass
    return layer.weight, layer.bias, layer.running_mean, layer.running_var, layer.num_batches_tracked


@functools.lru_cache
def _has_usual_attributes(cls: Any) -> bool:
    is_usual = cls.__getattr__ is nn.Module.__getattr__ and cls.__getattribute__ is object.__getattribute__
    return is_usual and not any(hasattr(cls, name) for name in _TENSORS)


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks)


def shows_output_to_hooks(module: nn.Module) -> bool:
    """To its own, or to those of all modules."""
    everyones = nn.modules.module
    return bool(module._forward_hooks or everyones._global_forward_hooks or everyones._global_forward_pre_hooks)


# ---- Tracers and the compiler

CAST = torch.ops.aten._to_copy.default  # what a graph has for `.to(dtype)`
CAN_COMPILE = torch.__version__ >= "2.6"  # older versions break the graph around the eager operator
is_compiling: Callable[[], bool] = _private("compiler.is_compiling", _private("_utils.is_compiling"))
is_tracing: Callable[[], bool] = _private("_C._is_tracing")
dispatch_modes: Callable[[], int] = _private("_C._len_torch_dispatch_stack")
without_dispatch_modes: Callable[[], AbstractContextManager[object]] = _private(
    "utils._python_dispatch._disable_current_modes"
)
function_modes: Callable[[], list[Any]] = _private("overrides._get_current_function_mode_stack")
is_under_functorch: Callable[[], bool] = _private("_C._are_functorch_transforms_active")


def outside_graphs(function: _Function) -> _Function:
    """As torch.compiler.disable, without importing Dynamo."""
    return cast(_Function, _private("_disable_dynamo", torch.compiler.disable)(function))


_frames: Any = _private("_C._dynamo.eval_frame")
_SKIPS_ALL_BELOW = hasattr(_frames, "_FrameExecStrategy")  # not in 2.6


def not_compiled_alone(function: _Function) -> _Function:
    """Dynamo may trace into it, but a call that has fallen out of a graph starts no new one, here or below.

    On torch 2.6 that holds only for the function itself.
    """
    if _SKIPS_ALL_BELOW:
        skip = _frames._FrameAction.SKIP
        _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
    elif hasattr(_frames, "skip_code"):
        _frames.skip_code(function.__code__)
    return function


def never_compiled(function: _Function) -> _Function:
    """For where eager code is entered. Unlike `outside_graphs` it loads nothing, and on a new torch costs nothing."""
    if _SKIPS_ALL_BELOW or not hasattr(_frames, "skip_code"):
        return not_compiled_alone(function)

    @functools.wraps(function)
    @not_compiled_alone
    def run(*arguments: Any) -> Any:
        compiler = _frames.set_eval_frame(None)
        try:
            return function(*arguments)
        finally:
            _frames.set_eval_frame(compiler)

    return cast(_Function, run)


def is_under_a_transform() -> bool:
    """torch.func or forward-mode AD."""
    return is_under_functorch() or forward_ad._current_level >= 0


def is_observed() -> bool:
    """By a tracer, a dispatch mode, torch.func or forward-mode AD, which are to see the program's own operations."""
    return is_tracing() or dispatch_modes() > 0 or is_under_functorch() or forward_ad._current_level >= 0


is_profiling: Callable[[], bool] = functools.partial(getattr, profiler, "_is_profiler_enabled")


def is_exporting() -> bool:
    """Not torch's function of this name: some versions of Dynamo take that to be true under torch.compile as well."""
    return bool(getattr(torch.compiler, "_is_exporting_flag", False))  # 2.6 lacks it


def is_recorded_by_make_fx() -> bool:
    from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode

    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    return any(isinstance(mode, ProxyTorchDispatchMode) for mode in modes)


def current_tracer() -> Any:
    """The one that is making a compiled graph, or None."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return getattr(get_proxy_mode(), "tracer", None)


def without_the_compiler() -> AbstractContextManager[object]:
    """Compiled functions run eagerly in it. There are none unless Dynamo is loaded."""
    return torch.compiler.set_stance("force_eager") if CAN_COMPILE and "torch._dynamo" in sys.modules else nullcontext()


def constant_in_graphs(function: _Function) -> _Function:
    """As torch.compiler.assume_constant_result, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


_taken_by_graphs: set[type] = set()


@constant_in_graphs
def let_graphs_take(subclass: type) -> bool:
    """As an ordinary tensor, from the first call after Dynamo has been loaded. Dynamo may make that call as it traces.

    It fails on some methods of a subclass, and a graph's first run refuses one even if its memory is ordinary.
    """
    if subclass not in _taken_by_graphs and "torch._dynamo" in sys.modules and CAN_COMPILE:
        from torch._dynamo.variables import builder
        from torch._functorch._aot_autograd import runtime_wrappers

        _taken_by_graphs.add(subclass)
        if hasattr(runtime_wrappers, "HANDLED_TYPES"):
            vars(runtime_wrappers)["HANDLED_TYPES"] += (subclass,)
        if (infer := getattr(builder, "infer_subclass_type", None)) is not None:
            vars(builder)["infer_subclass_type"] = lambda value: None if type(value) is subclass else infer(value)
    return True


@functools.cache
def order_as_collectives(namespace: str) -> None:
    """From now on. Inductor keeps its own collectives in order, and sorts all else by each rank's sizes."""
    from torch._inductor import comms

    is_torchs = comms.contains_collective

    def contains_collective(scheduled: Any, *arguments: Any, **options: Any) -> bool:
        parts = [getattr(getattr(part, "node", None), "op_overload", None) for part in scheduled.get_nodes()]
        is_ours = not (arguments or options) and any(getattr(part, "namespace", None) == namespace for part in parts)
        return bool(is_torchs(scheduled, *arguments, **options)) or is_ours

    vars(comms)["contains_collective"] = contains_collective


@functools.cache
def never_drop(operator: Any) -> None:
    from torch._higher_order_ops.effects import _EffectType, _register_effectful_op

    _register_effectful_op(operator, _EffectType.ORDERED)


# ---- Autograd

NO_BACKWARD = -1
current_backward: Callable[[], int] = _private("_C._current_graph_task_id")  # the number of the running backward pass
next_node_number: Callable[[], int] = _private("autograd._get_sequence_nr")  # nodes are numbered as they are made
is_forward_ad_enabled: Callable[[], bool] = _private("_C._is_fwd_grad_enabled")


def _unknown_hooks(_: bool) -> str | None:
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("there are some"):
            return None
    except RuntimeError:
        return "unknown"


# The innermost pair, or None. Torch 2.6 tells only whether there are any.
saved_tensor_hooks: Callable[[bool], Any] = _private("_C._autograd._top_saved_tensors_default_hooks", _unknown_hooks)
_running_node: Callable[[], Any] = _private("_C._current_autograd_node")
SHOWS_SAVED_TENSORS = hasattr(_private("_C._autograd.SavedTensor"), "data")  # from 2.10 on


def are_a_checkpoints(hooks: Any) -> bool:
    """Those of torch's non-reentrant one, in its forward pass or its recomputation."""
    return getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def after_backward(callback: Callable[[], None]) -> None:
    """At the end of the running pass. What it raises comes out of `backward()`."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def edges_of(node: Any) -> Any:
    """Its `next_functions`, past any property that a Function's node has put there."""
    owner: Any = super(BackwardCFunction, node) if isinstance(node, BackwardCFunction) else node
    return owner.next_functions


def is_a_frozen_convolution(node: Any) -> bool:
    """Other operators save only what they will read, but this one keeps its input for the shape."""
    return type(node).__name__ == "ConvolutionBackward0" and node.next_functions[1][0] is None


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def padding_by(node: Any) -> tuple[int, ...] | None:
    """The argument of `F.pad`, if this is its node."""
    return node._saved_pad if type(node).__name__ == "ConstantPadNdBackward0" else None


def node_class(function: Any) -> Any:
    """Of the nodes that an autograd Function makes."""
    return function._backward_cls


def running_node_number() -> int | None:
    """That of the node which the backward pass has reached. A leaf's has none, and final callbacks have no node."""
    node = _running_node()
    return None if node is None or hasattr(node, "variable") else node_number(node)


def is_checkpoint_frame(value: object) -> bool:
    """Whether it is the object that a non-reentrant checkpoint keeps from its forward pass to its recomputation."""
    return type(value) is getattr(torch.utils.checkpoint, "_CheckpointFrame", None)  # `checkpoints.py` proves it


def hidden_from_selective_checkpoints() -> AbstractContextManager[object]:
    """Such a checkpoint replays results by their order, and a recomputation lacks those of a first call."""
    return without_dispatch_modes() if dispatch_modes() and saved_tensor_hooks(True) is not None else nullcontext()


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """Function.apply without its Python half, which only serves torch.func and costs a tenth of a small layer.

    From now on its nodes call `backward` directly too, where torch's would look for it in each pass.
    """
    node_class(function).apply = function.backward
    apply: Callable[..., Tensor] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


def saved_as_they_are(node: Any) -> list[tuple[Any, Tensor]]:
    """Each tensor that an autograd node has saved without hooks, after the slot that holds it. No hook is run."""
    # A Function's own class would stay in the cache, and with it whatever its methods enclose.
    kind: Any = BackwardCFunction if isinstance(node, BackwardCFunction) else type(node)
    try:
        held = [getattr(node, name) for name in _slot_names(kind)]
    except RuntimeError:  # its backward pass has freed them
        return []
    slots = [slot for some in held for slot in (some if isinstance(some, tuple) else (some,)) if slot is not None]
    return [(slot, saved) for slot in slots if slot.unpack_hook is None and (saved := slot.data) is not None]


@functools.cache
def _slot_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


# ---- CUDA, tried on a GPU with torch 2.11


def cuda_getters() -> tuple[Callable[[], int], Callable[[int], int], Callable[[], bool]]:
    """Of the current device, of the address of a device's current stream, and of whether that is being captured.

    The public ones build objects.
    """
    return torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream, torch._C._cuda_isCurrentStreamCapturing


# ---- torch.distributed


def process_groups() -> Any:
    """torch's tables of live groups: `pg_names`, `pg_group_ranks` and `pg_map`."""
    return dist.distributed_c10d._world


# The wrapper whose forward is running, or None.
running_ddp: Callable[[], Any] = functools.partial(
    getattr, nn.parallel.DistributedDataParallel, "_active_ddp_module", None
)


_DDP: Any = nn.parallel.DistributedDataParallel
Replacement = tuple[type, str, Callable[..., None]]  # a class, the name of a method, and what takes its place


def ddp_broadcasting_in(block: Callable[[Tensor], AbstractContextManager[object]]) -> Replacement:
    """DDP has no hook for its buffers, and a hook on its module would change how that is compiled and fused."""
    return _DDP, "_sync_buffers", _in_block(_DDP._sync_buffers, block)


@functools.lru_cache  # Dynamo would compile again for each new function
def _in_block(original: Any, block: Callable[[Tensor], AbstractContextManager[object]]) -> Callable[[Any], None]:
    @functools.wraps(original)
    def sync_buffers(replica: Any) -> None:
        with block(replica.modules_buffers[0]):
            original(replica)

    return outside_graphs(sync_buffers)


def ddp_taking(ours: type) -> Replacement:
    """It refuses every nn.SyncBatchNorm in a CPU module, and a layer of ours may pass for one."""
    original = _DDP._passing_sync_batchnorm_handle

    @functools.wraps(original)
    def check(replica: Any, module: nn.Module) -> None:
        others = [layer for layer in module.modules() if isinstance(layer, TorchSyncBatchNorm)]
        original(replica, nn.ModuleList(layer for layer in others if not isinstance(layer, ours)))

    return _DDP, "_passing_sync_batchnorm_handle", check


def group_named(name: str) -> Any:
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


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

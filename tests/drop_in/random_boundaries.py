"""What a random program may wrap around any run of its operations. Each is given `inner(values)` and the values."""

import functools
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils import checkpoint as checkpoints
from torch.utils._python_dispatch import TorchDispatchMode


def on_tensors(wrap):
    """For `wrap(function, *tensors)`, which gives a tuple. Only what the operations have replaced comes out of it."""

    def boundary(run, inner, values):
        names, results = list(values), {}

        def function(*tensors):
            given = dict(zip(names, tensors))
            inner(own := dict(given))
            results.update({name: tensor is not given.get(name) for name, tensor in own.items()})
            return tuple(tensor for name, tensor in own.items() if results[name])

        outputs = wrap(function, *values.values())
        for name in set(names) - set(results):
            del values[name]
        values.update(zip([name for name, is_new in results.items() if is_new], outputs))

    return boundary


class StraightThrough(torch.autograd.Function):
    """It returns the very tensors that the operations made, and has a gradient of its own."""

    @staticmethod
    def forward(ctx, function, *tensors):
        ctx.count = len(tensors)
        return function(*tensors)

    @staticmethod
    def backward(ctx, *gradients):
        return None, *[sum(gradients) / 2] * ctx.count


class Looks(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


def within(context):
    def boundary(run, inner, values):
        with context():
            inner(values)

    return boundary


def in_inference_mode(run, inner, values):
    with torch.inference_mode():
        inner(values)
    values.update({name: tensor.clone() for name, tensor in values.items() if unseen_is_inference(tensor)})


def unseen_is_inference(tensor):
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.is_inference()


def in_a_thread(run, inner, values):
    def work():
        with run.checking_saved_tensors():
            inner(values)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(work).result()


def under_hooks(run, inner, values):
    def pack(tensor):
        return tensor.detach().abs().max(), tensor.detach()

    if run.is_checked:  # by hooks, which these would hide
        return inner(values)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[1]):
        inner(values)


def saves_sums(context, function, *args, **kwargs):
    is_sum = "sum" in function.__name__
    return checkpoints.CheckpointPolicy.MUST_SAVE if is_sum else checkpoints.CheckpointPolicy.PREFER_RECOMPUTE


def selectively():
    return checkpoints.create_selective_checkpoint_contexts(saves_sums)


def compiled(backend):
    def boundary(run, inner, values):
        (inner if run.is_checked else torch.compile(inner, backend=backend))(values)

    return boundary


CHECKPOINTS = {
    "checkpoint": on_tensors(functools.partial(checkpoints.checkpoint, use_reentrant=False)),
    "reentrant": on_tensors(functools.partial(checkpoints.checkpoint, use_reentrant=True)),
    "selective": on_tensors(functools.partial(checkpoints.checkpoint, use_reentrant=False, context_fn=selectively)),
}
COMPILERS = {"dynamo": compiled("eager"), "aot": compiled("aot_eager")}
BOUNDARIES = {
    **CHECKPOINTS,
    **COMPILERS,
    "function": on_tensors(StraightThrough.apply),
    "no_grad": within(torch.no_grad),
    "inference": in_inference_mode,
    "hooks": under_hooks,
    "dispatch mode": within(Looks),
    "function mode": within(lambda: torch.device("cpu")),
    "thread": in_a_thread,
}


def in_segments(run, operations, values, segments, reentrant):
    """`checkpoint_sequential`, for operations that have one input."""

    def alone(operation, h):
        operation.apply(run, own := {"h": h})
        return own["h"]

    functions = [functools.partial(alone, operation) for operation in operations]
    values["h"] = checkpoints.checkpoint_sequential(functions, segments, values["h"], use_reentrant=reentrant)

"""Whichever function of torch takes a fused layer's output first, it does what it does without `fuse`."""

import contextlib
import functools
import inspect
import itertools
import warnings

import torch
from torch.nn import functional
from torch.overrides import get_testing_overrides

from syncbn_adapters.torch_distributed import SyncBatchNorm, fuse
from tests.drop_in.random_operations import unseen
from tests.rig.oracle import make_batch, randomise

SHAPES = [(3, 3), (3, 3, 3), (2, 3, 4, 4), (2, 3, 2, 2, 2)]
# What an argument may be, from the shape of the output.
FILLERS = [
    lambda shape: make_batch(2, shape, torch.float64).dy.abs() / 8,
    lambda shape: 1,
    lambda shape: 0.5,
    lambda shape: True,
    lambda shape: False,
    lambda shape: [1],
    lambda shape: torch.zeros(shape, dtype=torch.int64),
    lambda shape: torch.arange(shape[0]),
    lambda shape: torch.ones(shape, dtype=torch.bool).tril(),
    lambda shape: torch.linspace(1, 2, 3, dtype=torch.float64),
    lambda shape: torch.float32,
    lambda shape: "sum",
    lambda shape: torch.ones(3, 3, *[1] * (len(shape) - 2), dtype=torch.float64),
    lambda shape: None,
    lambda shape: "tanh",
]
# Where the output goes among the arguments.
PLACES = [lambda z, rest: [z, *rest], lambda z, rest: [[z, z], *rest], lambda z, rest: [*rest[:1], z, *rest[1:]]]
# Their results hold addresses or whatever was in the memory, or they trust their arguments and may end the process.
LEFT_OUT = "empty", "data_ptr", "_cdata", "__hash__", "resize", "fbgemm", "quantize", "lstm", "gru", "rnn", "_set"
LEFT_OUT += ("distributed",)  # which need peers
MOST_FILLINGS = 50


def parameters(function, stand_in):
    """The names of those after the first that it needs, and of the others."""
    try:
        signature = inspect.signature(function if inspect.isfunction(function) else stand_in)
    except ValueError:
        return [], []
    named = [p for p in signature.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)][1:]
    if len(named) < len(inspect.signature(stand_in).parameters) - 1 and function is not stand_in:
        return parameters(stand_in, stand_in)  # it is a wrapper that takes anything
    return [p.name for p in named if p.default is p.empty], [p.name for p in named if p.default is not p.empty]


def leaves(value):
    if isinstance(value, (list, tuple)):
        return [leaf for item in value for leaf in leaves(item)]
    return [value] if torch.is_tensor(value) or type(value) in (bool, int, float, complex) else []


@functools.cache
def filled(fill, shape):
    return fill(shape)


def call(function, z, place, needed, optional):
    """Its results, and its optional arguments afterwards."""

    def fresh(fill):
        value = filled(fill, shape)
        return value.clone() if torch.is_tensor(value) else value

    shape = unseen(torch.Tensor.size, z)
    args, kwargs = list(map(fresh, needed)), {name: fresh(fill) for name, fill in optional.items()}
    return leaves([function(*place(z, args), **kwargs), *kwargs.values()])


def works(function, shape, *arguments):
    try:
        call(function, filled(FILLERS[0], shape).detach().requires_grad_().clone(), *arguments)
    except Exception:
        return False
    return True


def outcome(layer, function, shape, *arguments):
    """The results, and the gradient that they and an activation afterwards give. Or that it fails."""
    x = filled(FILLERS[0], shape).log().requires_grad_()
    torch.default_generator.manual_seed(0)
    z = layer(x)
    try:
        results = call(function, z, *arguments)
    except Exception:  # as on a matrix that is not positive
        return None
    results.append(functional.silu(z))
    tensors = [r for r in results if torch.is_tensor(r) and r.layout == torch.strided and not r.is_nested]
    terms = [(r.abs() + r.real).sum() for r in tensors if r.requires_grad]
    with contextlib.suppress(Exception):  # it has no derivative, or has changed what that needs
        torch.autograd.backward(terms)
    return [r for r in results if not torch.is_tensor(r)], [r.detach() for r in tensors], x.grad


def calls(function, stand_in):
    """For each place, one that works without the optional arguments, and two with each of those."""
    needed, optional = parameters(function, stand_in)
    fillings = list(itertools.islice(itertools.product(FILLERS, repeat=len(needed)), MOST_FILLINGS))
    fillings += [(fill,) * len(needed) for fill in FILLERS[1:] if len(needed) > 1]
    for place in PLACES if needed else PLACES[:2]:
        for filling, shape in itertools.product(fillings if place is PLACES[0] else fillings[:3], SHAPES):
            if works(function, shape, place, filling, {}):
                yield shape, place, filling, {}
                for name in optional:
                    tried = ((shape, place, filling, {name: fill}) for fill in FILLERS)
                    yield from itertools.islice((arguments for arguments in tried if works(function, *arguments)), 2)
                break


def test_results_and_gradients_are_the_same():
    warnings.simplefilter("ignore")
    plain, fused = (randomise(SyncBatchNorm(3, track_running_stats=False).double()) for _ in range(2))
    fuse(fused, recompute=True)
    different, called, with_options = [], set(), 0
    for function, stand_in in get_testing_overrides().items():
        name = torch.overrides.resolve_name(function) or function.__name__
        for arguments in [] if any(part in name for part in LEFT_OUT) else calls(function, stand_in):
            called.add(function)
            with_options += bool(arguments[-1])
            try:
                actual, expected = (outcome(layer, function, *arguments) for layer in (fused, plain))
                torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9, equal_nan=True)
            except (AssertionError, TypeError):
                different.append((name, *arguments[-1]))
    assert different == []
    assert len(called) > 1000 and with_options > 2000

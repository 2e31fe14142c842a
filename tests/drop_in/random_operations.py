"""The single operations of the random programs.

Each is given the `Run` and the program's values by name, and changes those. The main path is "h", and "side" adds up
what has branched off it.
"""

from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

from tests.rig.oracle import ACTIVATIONS


class Operation(NamedTuple):
    name: str
    apply: object
    has_one_input: bool = False  # and one result, both of them "h"
    is_hidden_write: bool = False


class Squares(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        ctx.save_for_backward(z)
        return z * z

    @staticmethod
    def backward(ctx, dy):
        return 2 * ctx.saved_tensors[0] * dy


class Reverses(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        return z

    @staticmethod
    def backward(ctx, dy):
        return -dy


def unseen(function, z):
    """As TorchScript and C++ extensions do."""
    with torch._C.DisableTorchFunctionSubclass():
        return function(z)


def without_grad(function, z):
    with torch.no_grad():
        function(z)


def dropping_the_result(function):
    return lambda z: (function(z), z)[1]


ACTIVATE = {
    **{str(module): module for module in ACTIVATIONS},
    **{f"{kind.__name__}_": kind(inplace=True) for kind in (nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish, nn.LeakyReLU)},
    "torch.relu": torch.relu,
    "silu by keyword": lambda z: functional.silu(input=z),
    "leaky_relu_": lambda z: functional.leaky_relu_(z, 0.2),
    "relu_, dropped": dropping_the_result(lambda z: z.relu_()),
    "silu_, dropped": dropping_the_result(lambda z: functional.silu(z, inplace=True)),
    "hardtanh": nn.Hardtanh(0, 2),
    "tanh": torch.tanh,
}
SUMS = {
    "z + skip": lambda z, skip: z + skip,
    "skip + z": lambda z, skip: torch.add(skip, z),
    "z += skip": lambda z, skip: z.add_(skip),
    "skip += z": lambda z, skip: skip.clone().add_(z),
    "z + 2 skip": lambda z, skip: z.add(skip, alpha=2),
    "z + part of skip": lambda z, skip: z + skip[:, :1],
}
# Each returns a term for "side", or None.
USES = {
    "shape": lambda z: z.shape and None,
    "nothing": lambda z: None if functional.dropout(z.contiguous(), 0.0) is z else 1 / 0,
    "sin": lambda z: z.sin(),
    "gelu": functional.gelu,
    "relu": functional.relu,
    "amax": lambda z: z.amax(2, keepdim=True).expand_as(z),
    "cat": lambda z: torch.cat([z, z], 1)[:, 1:4].cos(),
    "l1": lambda z: functional.l1_loss(z, torch.zeros_like(z), reduction="none", weight=torch.full_like(z, 0.5)),
    "power": lambda z: z**2,
    "a Function": Squares.apply,
    "a Function's view": lambda z: Reverses.apply(z).sin(),
    "unseen sin": lambda z: unseen(torch.sin, z),
    "detach": lambda z: z.detach().cos(),
}
CHANGES = {
    "mul_": lambda z: z.mul_(1.5),
    "neg_ of a view": lambda z: z[:, 0].neg_(),
    "unseen mul_": lambda z: unseen(lambda z: z.mul_(0.5), z),
    "add_ without grad": lambda z: without_grad(lambda z: z.add_(0.25), z),
}
HIDDEN_WRITES = {
    "data.add_": lambda z: z.data.add_(0.25),
    "data.neg_": lambda z: z.data.neg_(),
    "prune": lambda z: z.data[:, 1].zero_(),
    "swap": lambda z: z.data.copy_(z.data.flip(1)),
    "numpy": lambda z: z.detach().numpy().__imul__(-1),
    "unseen data.sub_": lambda z: unseen(lambda z: z.data.sub_(0.5), z),
}


def on_h(name, function):
    """`function(run, h)` gives the next."""
    return Operation(name, lambda run, values: values.update(h=function(run, values["h"])), has_one_input=True)


def convolve(unit, is_frozen):
    def trainable(run, h):
        return run.units[unit].conv(h)

    def frozen(run, h):
        return functional.conv1d(run.never_read(h), run.units[unit].conv.weight.detach())

    return on_h("frozen conv", frozen) if is_frozen else on_h("conv", trainable)


def normalise(unit):
    return on_h("norm", lambda run, h: run.normalise(run.units[unit].norm, h))


def pass_on(unit):
    return on_h("identity", lambda run, h: run.units[unit].passing(h))


def activate(name):
    return on_h(name, lambda run, h: ACTIVATE[name](h))


def branch(unit, how):
    """To "skip"."""

    def apply(run, values):
        h = values["h"]
        if how == "norm":
            values["skip"] = run.normalise(run.units[unit].side_norm, h.cos())
        else:
            values["skip"] = h if how == "input" else h.sin()

    return Operation(f"skip from {how}", apply)


def add(name):
    return Operation(name, lambda run, values: values.update(h=SUMS[name](values["h"], values["skip"])))


def store():
    """As "z"."""
    return Operation("store", lambda run, values: values.update(z=values["h"]))


def drop(key):
    return Operation(f"drop {key}", lambda run, values: values.pop(key))


def use(name, key):
    def apply(run, values):
        term = USES[name](values[key])
        if term is not None:
            values["side"] = values["side"] + term

    return Operation(f"{name} of {key}", apply)


def change(name, key):
    return Operation(f"{name} of {key}", lambda run, values: CHANGES[name](values[key]), key == "h")


def write(name, key):
    def apply(run, values):
        run.before_a_write(values[key], is_seen=not name.startswith("unseen"))
        HIDDEN_WRITES[name](values[key])

    return Operation(f"{name} of {key}", apply, key == "h", is_hidden_write=True)


OBSERVERS = "hook", "retain", "late hook", "inputs", "node", "edge"


def observe(label, how, key, on_rank):
    """Takes a gradient, on one rank or with None on all."""

    def apply(run, values):
        if on_rank is None or run.rank in (None, on_rank):
            run.observe((label, on_rank), how, values[key])

    return Operation(f"{how} on {key}", apply, key == "h")

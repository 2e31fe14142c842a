"""Seeded programs that do all sorts of things to a norm's output, and that change their ways in a late step."""

import contextlib
import functools
import random
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.rig.oracle import ACTIVATIONS, randomise

WIDTH, LENGTH = 3, 4
STEPS = 3


class Doubles(torch.autograd.Function):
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


ACTIVATE = [
    *ACTIVATIONS,
    *(kind(inplace=True) for kind in (nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish, nn.LeakyReLU)),
    torch.relu,
    lambda z: functional.silu(input=z),
    lambda z: functional.leaky_relu_(z, 0.2),
    dropping_the_result(lambda z: z.relu_()),
    dropping_the_result(lambda z: functional.silu(z, inplace=True)),
    nn.Hardtanh(0, 2),
    torch.tanh,
    nn.Identity(),
]
SUMS = [lambda z, skip: z + skip, lambda z, skip: torch.add(skip, z), lambda z, skip: z.add_(skip)]
SUMS += [lambda z, skip: skip.clone().add_(z), lambda z, skip: z.add(skip, alpha=2), lambda z, skip: z + skip[:, :1]]

# Each is given a tensor. It may change it, and returns a term for the unit's result or None.
USES = [
    lambda z: z.shape and None,
    lambda z: functional.dropout(z.contiguous(), 0.0) is z or 1 / 0,
    lambda z: z.sin(),
    lambda z: functional.gelu(z),
    lambda z: z.amax(2, keepdim=True),
    lambda z: torch.cat([z, z], 1)[:, 1:4].cos(),
    Doubles.apply,
    lambda z: Reverses.apply(z).sin(),
    lambda z: unseen(torch.sin, z),
    lambda z: z.detach().cos(),
]
CHANGES = [
    lambda z: z.mul_(1.5),
    lambda z: z[:, 0].neg_(),
    lambda z: unseen(lambda z: z.mul_(0.5), z),
    lambda z: without_grad(lambda z: z.add_(0.25), z),
    lambda z: z.data.add_(0.25),
    lambda z: z.detach().numpy().__imul__(-1),
]
if torch.__version__ >= "2.3":
    CHANGES += [lambda z: unseen(lambda z: z.data.sub_(0.5), z)]
HOOKS = {
    "register_forward_hook": lambda module, inputs, output: output.detach().sum().item() and None,
    "register_full_backward_hook": lambda *_: None,
}


def under_hooks(call, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: [t.detach()], lambda packed: packed[0]):
        return call(x)


WRAPPERS = {
    None: lambda call, x: call(x),
    "hooks": under_hooks,
    "checkpoint": functools.partial(checkpoint, use_reentrant=False),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
}


class Way(NamedTuple):
    """What one unit does in one step."""

    activation: object
    add: object
    skip: str
    before: list  # uses and changes of the norm's output
    between: list  # of the sum
    after: list  # of the activation's input, once that has run
    of_result: list
    of_skip: list  # straight after the sum, or after the activation
    observer: object  # how the gradient of the norm's output is taken, when, and on which rank
    wrapper: object


def draw_way(draw, has_reentrant):
    def some(chance, options=USES + CHANGES):
        return [draw.choice(options) for _ in range(2) if draw.random() < chance]

    wrapper = draw.choice([None] * 5 + ["checkpoint", "hooks", "reentrant" if has_reentrant else None])
    observer = draw.choice(["hook", "retain", "inputs"]), draw.choice(["before", "after", "late"]), draw.randrange(3)
    add, skip = draw.choice(SUMS) if draw.random() < 0.4 else None, draw.choice(["input", "input", "norm", "fresh"])
    of_skip = [(draw.random() < 0.5, change) for change in some(0.3, CHANGES) if skip != "input"]
    after = some(0.12, USES) + some(0.02, CHANGES[:1])
    observer = observer if draw.random() < 0.25 and wrapper in (None, "hooks") else None
    return Way(draw.choice(ACTIVATE), add, skip, some(0.12), some(0.1), after, some(0.07), of_skip, observer, wrapper)


class Unit(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.conv, self.passing = nn.Conv1d(WIDTH, WIDTH, 1), nn.Identity()
        self.norm, self.side_norm = (randomise(nn.BatchNorm1d(WIDTH), seed + n) for n in (0, 100))

    def forward(self, x, way, observe):
        terms = []

        def apply(functions, tensor):
            for function in functions:
                term = function(tensor)
                if function in USES and torch.is_tensor(term):
                    terms.append(term)

        z = self.norm(self.conv(x))
        observe("before", z)
        apply(way.before, z)
        given = z if way.before or way.after else self.passing(z)
        if way.add:
            skip = x if way.skip == "input" else self.side_norm(x.cos()) if way.skip == "norm" else x.sin()
            given = way.add(given, skip)
            apply([change for is_early, change in way.of_skip if is_early], skip)
            apply(way.between, given)
        y = way.activation(given)
        if way.add:
            apply([change for is_early, change in way.of_skip if not is_early], skip)
        observe("after", z)
        apply(way.after, given)
        apply(way.of_result, y)
        return sum(terms, y)


class Observer:
    """Takes the gradient of one norm's output."""

    def __init__(self, way, rank):
        how, self.when, on_rank = way.observer or (None, None, None)
        self.how, self.z, self.seen = how if rank is None or on_rank in (rank, 2) else None, None, []

    def observe(self, now, z):
        if self.how is not None and (self.when == "late" or self.how != "hook"):
            self.z = z
        if now == self.when and self.how == "hook":
            z.register_hook(self.seen.append)
        elif now == self.when and self.how == "retain":
            z.retain_grad()

    def gradient(self):
        if self.how == "hook":
            return sum(self.seen) if self.seen else None
        return None if self.how is None else self.z.grad


class Program:
    def __init__(self, seed):
        draw = random.Random(seed)
        self.seed, self.recompute = seed, draw.random() < 0.6
        self.kind = draw.choice(["backward", "backward", "twice", "penalty"])
        first = [draw_way(draw, self.kind != "penalty") for _ in range(draw.randint(2, 5))]
        late = [draw_way(draw, self.kind != "penalty") if draw.random() < 0.5 else way for way in first]
        self.ways = [first] * (STEPS - 1) + [late]
        # For each pass of each step: the hook, the unit that has it, and the rank, of which 2 means both.
        self.hooks = [
            [(draw.choice(list(HOOKS)), draw.randrange(8), draw.randrange(3)) for _ in range(2)] for _ in range(STEPS)
        ]

    def build(self):
        torch.manual_seed(self.seed)
        return nn.ModuleList(Unit(n) for n in range(len(self.ways[0]))).double()

    def hooked(self, units, step, phase, rank):
        register, unit, on_rank = self.hooks[step][phase]
        if unit >= len(units) or rank is None or on_rank not in (rank, 2):
            return contextlib.nullcontext()
        way = self.ways[step][unit]
        if "backward" in register and (way.add or way.activation not in ACTIVATIONS or way.of_result):
            return contextlib.nullcontext()  # torch forbids a change in place after such a hook
        return getattr(units[unit].passing, register)(HOOKS[register])

    def run(self, units, step, x, dy, rank):
        """Its output, and the gradients that it has observed. The oracle has no rank, wrappers or modules' hooks."""
        ways, y = self.ways[step], x
        observers = [Observer(way, rank) for way in ways]
        with self.hooked(units, step, 0, rank):
            for unit, way, observer in zip(units, ways, observers):
                call = functools.partial(unit, way=way, observe=observer.observe)
                y = call(y) if rank is None else WRAPPERS[way.wrapper](call, y)
        for observer in observers:
            observer.observe("late", observer.z)
        asked = [observer.z for observer in observers if observer.how == "inputs"]
        if any(way.wrapper == "reentrant" for way in ways):  # which refuses `inputs`
            while asked:
                asked.pop().retain_grad()
        loss = (y * dy).sum()
        with self.hooked(units, step, 1, rank):
            if self.kind == "penalty":
                loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum() + (step == 1) * loss
            if self.kind == "twice":
                loss.backward(retain_graph=True)
            loss.backward(inputs=[x, *units.parameters(), *asked] if asked else None)
        return y, {index: seen for index, one in enumerate(observers) if (seen := one.gradient()) is not None}

"""Seeded programs that do all sorts of things around their norms, and that change their ways in a late step.

A program is a list of operations, and a boundary may begin or end between any two of them.
"""

import contextlib
import itertools
import random

import torch
from torch import nn

from tests.drop_in import random_operations as ops
from tests.drop_in.random_boundaries import BOUNDARIES, CHECKPOINTS, COMPILERS, in_segments
from tests.drop_in.random_operations import Operation
from tests.rig.oracle import randomise

WIDTH, LENGTH = 3, 4
STEPS = 3


def reads(module, inputs, output):
    if torch.is_tensor(output):  # a compiled graph is a module too
        assert type(output) is torch.Tensor or not isinstance(module, nn.BatchNorm1d)
        output.tolist()


def expects_one_gradient(module, of_inputs, of_outputs):
    assert len(of_outputs) == 1


HOOKS = [
    lambda unit: unit.norm.register_forward_hook(reads),
    lambda unit: unit.passing.register_forward_hook(reads),
    lambda unit: unit.passing.register_forward_pre_hook(lambda module, inputs: inputs[0].shape and None),
    lambda unit: nn.modules.module.register_module_forward_hook(reads),
    lambda unit: unit.norm.register_backward_hook(expects_one_gradient),
]


class Unit(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.conv, self.passing = nn.Conv1d(WIDTH, WIDTH, 1), nn.Identity()
        self.norm, self.side_norm = (randomise(nn.BatchNorm1d(WIDTH), seed + n) for n in (0, 100))
        if seed == 2:  # torch wraps the output for it, and then forbids a change in place
            self.side_norm.register_full_backward_hook(lambda *_: None)


def draw_unit(draw, unit):
    """A convolution, a norm, perhaps a sum, and an activation, with this and that between them."""

    def some(chance, key, may_change=True):
        options = [(ops.use, ops.USES)] * 2 + [(ops.write, ops.HIDDEN_WRITES)]
        options += [(ops.change, ops.CHANGES)] * may_change
        made = [make(draw.choice(list(names)), key) for make, names in draw.choices(options, k=2)]
        label = unit, draw.random()
        made.append(ops.observe(label, draw.choice(ops.OBSERVERS), key, draw.choice([0, 1, None])))
        return [operation for operation in made if draw.random() < chance]

    adds, stores = draw.random() < 0.4, draw.random() < 0.3
    made = [ops.branch(unit, draw.choice(["input", "input", "norm", "fresh"]))] * adds
    made += [ops.convolve(unit, draw.random() < 0.2), ops.normalise(unit), *some(0.08, "h")]
    made += [ops.pass_on(unit)] * (draw.random() < 0.5)
    if adds:
        made += [ops.add(draw.choice(list(ops.SUMS))), *some(0.05, "h"), *some(0.08, "skip", False)]
    made += [ops.store()] * stores + [ops.activate(draw.choice(list(ops.ACTIVATE)))]
    made += [*some(0.1, "skip", False), ops.drop("skip")] if adds else []
    made += [*some(0.4, "z", False), ops.drop("z")] if stores else []
    return made + some(0.08, "h", False)


def execute(run, operations, values):
    for operation in operations:
        operation.apply(run, values)


def bounded(name, operations):
    def apply(run, values):
        BOUNDARIES[name](run, lambda values: execute(run, operations, values), values)

    return Operation(f"{name}[{', '.join(operation.name for operation in operations)}]", apply)


def sequential(draw, operations, reentrant):
    segments = draw.randint(2, len(operations))
    name = f"{segments} segments, {reentrant=}[{', '.join(operation.name for operation in operations)}]"
    return Operation(name, lambda run, values: in_segments(run, operations, values, segments, reentrant))


def draw_boundaries(draw, operations, kinds, depth=0):
    result, rest = [], list(operations)
    while rest:
        if draw.random() > (0.12 if depth == 0 else 0.05):
            result.append(rest.pop(0))
            continue
        kind, inner = draw.choice(kinds), rest[: draw.choice([1, 2, 2, 3, 4, 7])]
        if kind == "sequential":
            inner = list(itertools.takewhile(lambda operation: operation.has_one_input, rest))
        elif kind in COMPILERS:
            inner = list(itertools.takewhile(lambda operation: not operation.is_hidden_write, inner))
        if len(inner) < 1 + (kind == "sequential"):
            continue
        del rest[: len(inner)]
        if kind == "sequential":
            result.append(sequential(draw, inner, "reentrant" in kinds and draw.random() < 0.5))
        elif kind in COMPILERS:
            result.append(bounded(kind, inner))
        else:  # another thread cannot know that it is being recomputed
            allowed = [other for other in kinds if other != "thread" or kind not in CHECKPOINTS]
            result.append(bounded(kind, draw_boundaries(draw, inner, allowed, depth + 1)))
    return result


class Run:
    """One step of a program, on a rank or with None on the joined batch."""

    is_checked = False

    def __init__(self, units, rank):
        self.units, self.rank = units, rank
        self.stored, self.seen = {}, {}

    def normalise(self, norm, x):
        return norm(x)

    def never_read(self, tensor):
        """The operation that it is given to saves it, but has no use for its values."""
        return tensor

    def before_a_write(self, tensor, is_seen):
        """`is_seen`: whether the tensor's class is told of it."""

    def checking_saved_tensors(self):
        return contextlib.nullcontext()

    def observe(self, label, how, tensor):
        def note(gradient):
            self.seen[label] = self.seen.get(label, 0) + gradient.detach()

        def note_all(gradients):
            if gradients[0] is not None and len(gradients) == 1:
                note(gradients[0])

        if not tensor.requires_grad:
            return
        if how == "hook":
            tensor.register_hook(lambda gradient: None if gradient is None else note(gradient))
        elif how == "node" and tensor.grad_fn is not None and tensor.output_nr == 0:
            tensor.grad_fn.register_prehook(note_all)
        elif how == "edge" and type(tensor.grad_fn).__name__.startswith(("Silu", "Gelu", "Joined")):
            is_smooth = getattr(getattr(tensor.grad_fn, "source", None), "joined", ("silu",))[0][:4] in ("silu", "gelu")
            if is_smooth and tensor.grad_fn.next_functions[0][1] == 0:
                tensor.grad_fn.next_functions[0][0].register_prehook(note_all)
        elif how not in ("node", "edge"):
            self.stored.setdefault(label, (how, tensor))
            if how == "retain":
                tensor.retain_grad()

    def gradients(self):
        taken = {label: tensor.grad for label, (_, tensor) in self.stored.items() if tensor.grad is not None}
        return {**taken, **self.seen}


class CheckedRun(Run):
    """It fails where plain torch's own gradient is not that of its forward pass, nor what a program could mean.

    A hidden write may reach what autograd has saved of that very tensor since the last norm: so a pruned output moves a
    ReLU's kink. Anything else that is saved must stay as it was.
    """

    is_checked = True

    def __init__(self, units, rank):
        super().__init__(units, rank)
        self._open = []

    def _settle(self, but_for=None):
        for box in self._open:
            if "values" not in box and box["original"] is not but_for:
                box["values"] = box["tensor"].clone()

    def normalise(self, norm, x):
        z = norm(x)
        self._settle()
        return z

    def never_read(self, tensor):
        return tensor.clone()

    def before_a_write(self, tensor, is_seen):
        if torch._C._current_graph_task_id() >= 0:
            is_an_input = any(torch._C._is_alias_of(box["tensor"], tensor) for box in self._open)
            assert not is_an_input, "a recomputation would write to its input a second time"
        self._settle(but_for=tensor if is_seen else None)

    def checking_saved_tensors(self):
        def pack(tensor):
            self._open.append({"original": tensor, "tensor": tensor.detach()})
            return self._open[-1]

        def unpack(box):
            is_a_buffer = box["tensor"].dim() == 1
            assert is_a_buffer or torch.equal(box["tensor"], box.get("values", box["tensor"])), "it has changed"
            return box["tensor"]

        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


class Program:
    def __init__(self, seed, compiles):
        draw = random.Random(seed)
        self.seed, self.recompute, self.kernels = seed, draw.random() < 0.6, draw.choice(["native", "native", "aten"])
        self.kind = draw.choice(["backward", "backward", "twice", "inputs", *["penalty"] * (not compiles)])
        self.depth = draw.randint(2, 4)
        first = [draw_unit(draw, unit) for unit in range(self.depth)]
        late = [draw_unit(draw, unit) if draw.random() < 0.5 else same for unit, same in enumerate(first)]
        first, late = (list(itertools.chain(*units)) for units in (first, late))
        kinds = [kind for kind in BOUNDARIES if kind not in COMPILERS] + ["checkpoint", "sequential"] * 2
        kinds += ["reentrant"] * 3
        if compiles:  # a graph with a backward pass of its own saves other tensors than torch's operators do
            kinds += ["dynamo" if any(operation.is_hidden_write for operation in first + late) else "aot", "dynamo"] * 5
        unfit = {"penalty": ("reentrant", "selective"), "inputs": ("reentrant",), "twice": ("selective", "aot")}
        kinds = [kind for kind in kinds if kind not in unfit.get(self.kind, ())]
        self.steps = [draw_boundaries(draw, first, kinds)] * (STEPS - 1) + [draw_boundaries(draw, late, kinds)]
        # For each pass of each step: the hook, the unit that has it, and the rank, of which 2 means both.
        self.hooks = [
            [(draw.choice(HOOKS), draw.randrange(10), draw.randrange(3)) for _ in range(2)] for _ in range(STEPS)
        ]

    def __str__(self):
        steps = ("\n  ".join(operation.name for operation in step) for step in self.steps[-2:])
        options = f"program {self.seed}: {self.kind}, recompute={self.recompute}, {self.kernels}"
        return "\nthen\n  ".join([options, *steps])

    def build(self):
        torch.manual_seed(self.seed)
        return nn.ModuleList(Unit(n) for n in range(self.depth)).double()

    def _hooked(self, run, step, phase):
        register, unit, on_rank = self.hooks[step][phase]
        if unit >= self.depth or run.rank is None or on_rank not in (run.rank, 2):
            return contextlib.nullcontext()
        return register(run.units[unit])

    def forward(self, run, step, x):
        values = {"h": x * 1, "side": x / 2}
        with self._hooked(run, step, 0), run.checking_saved_tensors():
            execute(run, self.steps[step], values)
            return values["h"] + values["side"] + x

    def backward(self, run, step, x, loss):
        asked = []
        for how, tensor in run.stored.values():
            if how == "inputs" and self.kind == "inputs":
                asked.append(tensor)
            elif how != "retain":
                tensor.retain_grad()
        with self._hooked(run, step, 1):
            if self.kind == "penalty":
                loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum() + (step == 1) * loss
            if self.kind == "twice":
                loss.backward(retain_graph=True)
            loss.backward(inputs=[x, *run.units.parameters(), *asked] if self.kind == "inputs" else None)

"""The extension refuses a bad argument before it touches memory."""

import array
import subprocess
import sys

import numpy as np
import pytest

from syncbn_adapters._native import extension
from tests.native.arrays import activation

SHAPE = (2, 3, 4)
PLAN = (0, *SHAPE, 1)
# a: an activation, v: a vector to read, w: a vector to write, -: a flag
SIGNATURES = {"moments": "aww", "normalize": "aaavvv-", "gradient_sums": "aaaavww", "input_gradient": "aaavvvv"}


def positions(kinds):
    found = [(name, at) for name, signature in SIGNATURES.items() for at, kind in enumerate(signature) if kind in kinds]
    return pytest.mark.parametrize(("name", "at"), found)


class Call:
    def __init__(self, name):
        self.function, kinds = getattr(extension, name), SIGNATURES[name]
        self.arrays = [np.full(SHAPE, 7, np.float32) if kind == "a" else np.full(3, 7.0) for kind in kinds]
        self.arguments = [
            activation(data) if kind == "a" else True if kind == "-" else data for kind, data in zip(kinds, self.arrays)
        ]

    def refuses(self, error, match, plan=PLAN, at=None, value=None):
        with pytest.raises(error, match=match):
            self.function(plan, *(value if i == at else argument for i, argument in enumerate(self.arguments)))
        assert all((data == 7).all() for data in self.arrays)


@pytest.mark.parametrize("name", SIGNATURES)
def test_bad_plans(name):
    call = Call(name)
    for plan in [None, list(PLAN), PLAN[:4], (*PLAN, 1), (0, 2.0, 3, 4, 1)]:
        call.refuses(TypeError, "plan", plan)
    for plan in [(4, *SHAPE, 1), (-1, *SHAPE, 1), (0, *SHAPE, 0), (0, *SHAPE, 10**6), (0, -2, 3, -4, 1)]:
        call.refuses(ValueError, "plan", plan)
    wraps_to_the_right_size = (0, 2**62 + 2, 3, 4, 1)
    for plan in [wraps_to_the_right_size, (0, 2**64, 3, 4, 1), (0, 2**40, 2**40, 0, 1), (3, 0, 2**61 + 3, 0, 1)]:
        call.refuses(ValueError, "plan", plan)
    call.refuses(ValueError, "96 bytes, but the plan describes 192", (1, *SHAPE, 1))
    call.function(PLAN, *call.arguments)


@pytest.mark.parametrize("name", SIGNATURES)
def test_wrong_number_of_arguments(name):
    call = Call(name)
    for arguments in [call.arguments[:-1], [*call.arguments, None]]:
        with pytest.raises(TypeError, match=name):
            call.function(PLAN, *arguments)


@positions("a")
def test_bad_activations(name, at):
    call = Call(name)
    address, size = call.arguments[at]
    for value in [address, (address,), [address, size], (float(address), size)]:
        call.refuses(TypeError, "address, nbytes", at=at, value=value)
    for value in [(address, size - 4), (address, size + 4), (address, 0), (address, -size), (-address, size)]:
        call.refuses(ValueError, "bytes", at=at, value=value)
    for value in [(0, size), (address + 2, size), (2**64 - 8, size)]:
        call.refuses(ValueError, "null, misaligned or too high", at=at, value=value)


@positions("vw")
def test_bad_vectors(name, at):
    call = Call(name)
    swapped = np.dtype(np.float64).newbyteorder()
    for value in [[0.0] * 3, np.zeros(6)[::2], np.zeros(6, np.float32), np.zeros(3, np.int64), np.zeros(3, swapped)]:
        call.refuses(TypeError, "float64", at=at, value=value)
    for length in [0, 2, 4]:
        call.refuses(ValueError, f"{length} items, not 3", at=at, value=np.zeros(length))
    call.refuses(ValueError, "misaligned", at=at, value=np.zeros(4).view(np.uint8)[1:25].view(np.float64))


@positions("w")
def test_read_only_outputs(name, at):
    Call(name).refuses(TypeError, "writable", at=at, value=np.frombuffer(bytes(24)))


def test_a_gated_output_needs_a_gate():
    Call("gradient_sums").refuses(ValueError, "gated_out needs y", at=2, value=None)


def test_vectors_may_be_slices_or_other_buffers():
    x, message, m2 = np.ones(SHAPE, np.float32), np.zeros(5), array.array("d", [9] * 3)
    extension.moments(PLAN, activation(x), message[1:4], m2)
    assert (message.tolist(), m2.tolist()) == ([0, 1, 1, 1, 0], [0, 0, 0])


def test_the_best_instruction_set_is_the_default():
    assert extension._instruction_sets()[-1] == "baseline"
    code = "from syncbn_adapters._native import extension; print(extension.instruction_set())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == extension._instruction_sets()[0]
    with pytest.raises(ValueError, match="mmx"):
        extension._use_instruction_set("mmx")

"""The extension refuses a bad argument before it touches memory."""

import subprocess
import sys

import numpy as np
import pytest

from syncbn_adapters._native import extension
from syncbn_core.message import message_length
from tests.native.arrays import Memory
from tests.native.kernels import HEADER, peers

SHAPE = (2, 3, 4)
SPEC = (*SHAPE, 0, 0, 0, 0, 0)
SHARED = ["spec", "threads", "x", "mask", "statistics"]
EPILOGUE = ["y", "bias", "residual", "activation"]
SIGNATURES = {
    "forward": [*SHARED, "peers", "weight", ["running_mean", "running_var", "counter", "momentum"], "eps", EPILOGUE],
    "normalize": [*SHARED, EPILOGUE],
    "differs": [*SHARED, ["y", "bias", "residual", "no activation"]],
    "backward": [*SHARED, "peers", EPILOGUE, "dy", "dz", "dx", "dweight", "dbias"],
    "checksum": ["spec", "threads", "padded", "sides"],
    "pad": ["spec", "threads", "y", "padded", "sides"],
    "copy_bias": ["spec", "bias"],
}
TENSORS = {
    **dict.fromkeys(["x", "y", "residual", "dy", "dz", "dx"], (SHAPE, np.float32)),
    **dict.fromkeys(["weight", "bias", "running_mean", "running_var", "dweight", "dbias"], (3, np.float32)),
    "padded": ((2, 4, 6), np.float32),
    "mask": ((2, 4), np.uint8),
    "statistics": ((5, 3), np.float64),
    "counter": (1, np.int64),
}
PLAIN = {"spec": SPEC, "threads": 1, "peers": peers(), "momentum": 0.1, "eps": 1e-5, "activation": ("relu", 0.0)}
PLAIN["sides"] = (0, 2, 0), (1, 3, 0), (0, 4, 2)


class Call:
    def __init__(self, name):
        self.name = name
        self.tensors = {argument: Memory(np.full(shape, 7, dtype)) for argument, (shape, dtype) in TENSORS.items()}

    def run(self, **changed):
        values = {**PLAIN, **self.tensors, **changed}
        parts = SIGNATURES[self.name]
        getattr(extension, self.name)(*(values[p] if isinstance(p, str) else tuple(map(values.get, p)) for p in parts))

    def refuses(self, error, match, **changed):
        with pytest.raises(error, match=match):
            self.run(**changed)
        assert all((tensor.array == 7).all() for tensor in self.tensors.values())


@pytest.mark.parametrize("name", SIGNATURES)
def test_bad_specs(name):
    call, dtypes = Call(name), SPEC[3:]
    for spec in [None, list(SPEC), SPEC[:7], (*SPEC, 1), (2.0, 3, 4, *dtypes)]:
        call.refuses(TypeError, "spec", spec=spec)
    wraps_to_the_right_size = (2**62 + 2, 3, 4)
    for sizes in [wraps_to_the_right_size, (-2, 3, -4), (2**64, 3, 4), (2**40, 2**40, 0), (0, 2**61, 0), (2, 0, 4)]:
        call.refuses(ValueError, "spec", spec=(*sizes, *dtypes))
    for spec in [(*SHAPE, 4, 0, 0, 0, 0), (*SHAPE, 0, 0, 0, 0, 4), (*SHAPE, -1, 0, 0, 0, 0)]:
        call.refuses(ValueError, "spec", spec=spec)
    for threads in [0, -1, 10**6] if "threads" in SIGNATURES[name] else []:
        call.refuses(ValueError, "threads", threads=threads)
    size = {"checksum": 192, "copy_bias": 12}.get(name, 96)  # of the first tensor that it reads
    in_float64 = (*SHAPE, 0, 0, 1, 0, 0) if name == "copy_bias" else (*SHAPE, 1, 0, 0, 0, 0)
    call.refuses(ValueError, f"{size} bytes, but the spec describes {2 * size}", spec=in_float64)
    call.run()


@pytest.mark.parametrize(
    ("name", "argument"),
    [(name, part) for name, parts in SIGNATURES.items() for part in np.hstack(parts).tolist() if part in TENSORS],
)
def test_bad_tensors(name, argument):
    call = Call(name)
    good = call.tensors[argument]

    def changed(**fields):
        bad = Memory(good.array)
        vars(bad).update(fields)
        return {argument: bad}

    call.refuses(AttributeError, "data_ptr", **{argument: good.array})
    call.refuses(TypeError, argument, **changed(address=float(good.address)))
    for nbytes in [good.nbytes - 4, good.nbytes + 4, 0, -good.nbytes]:
        call.refuses(ValueError, argument, **changed(nbytes=nbytes))
    for address in [0, 2**64 - 8, *([good.address + 2] if good.array.itemsize > 1 else [])]:
        call.refuses(ValueError, "null, misaligned or too high", **changed(address=address))


@pytest.mark.parametrize("name", ["checksum", "pad"])
def test_bad_sides(name):
    call, inner = Call(name), PLAIN["sides"][1:]
    for sides in [list(PLAIN["sides"]), ((0, 2), *inner), ((0, 2.0, 0), *inner)]:
        call.refuses(TypeError, "must be|integer", sides=sides)
    wraps_to_the_right_size = (2**62, 2, 0)
    for outer in [(-1, 2, 1), (1, 2, -1), (1, 0, 1), (0, 3, 0), (2**63 - 1, 2, 2**63 - 1), wraps_to_the_right_size]:
        call.refuses(ValueError, "the sides", sides=(outer, *inner))
    call.refuses(ValueError, "the sides", sides=((0, 1, 0),) * 100 + PLAIN["sides"])
    call.refuses(ValueError, "padded has 192 bytes", sides=((0, 2, 1), *inner))


def test_other_bad_arguments():
    Call("differs").refuses(ValueError, "without an activation", **{"no activation": ("relu", 0.0)})
    Call("backward").refuses(ValueError, "an activation and dz come as a pair", dz=None)
    Call("forward").refuses(ValueError, "no kernel for the activation", activation=("tanh", 0.0))
    Call("forward").refuses(TypeError, "must be", activation=True)
    Call("forward").refuses(TypeError, "real number", momentum="0.1")
    Call("forward").refuses(AttributeError, "data_ptr", x=None)
    for bad in [[], (b"short", None, print), (HEADER.tobytes(), None)]:
        Call("forward").refuses(TypeError, "peers", peers=bad)
    Call("forward").refuses(ValueError, "Capsule", peers=(HEADER.tobytes(), object(), print))


def test_a_bad_exchange_moves_nothing():
    length = message_length(3)
    misaligned = np.zeros(8 * length + 1, np.uint8)[1:]
    for answer in [np.zeros(0), np.zeros(length + 1), np.zeros(length, np.float32), misaligned]:
        Call("forward").refuses(ValueError, "not aligned rows", peers=peers(answer))
    Call("forward").refuses(TypeError, "bytes-like", peers=peers("text"))
    Call("forward").refuses(ZeroDivisionError, "zero", peers=(HEADER.tobytes(), None, lambda message: 1 / 0))


def test_the_best_instruction_set_is_the_default():
    assert extension._instruction_sets()[-1] == "baseline"
    code = "from syncbn_adapters._native import extension; print(extension.instruction_set())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == extension._instruction_sets()[0]
    with pytest.raises(ValueError, match="mmx"):
        extension._use_instruction_set("mmx")

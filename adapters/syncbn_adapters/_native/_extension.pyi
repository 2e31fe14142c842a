from collections.abc import Callable, Sequence
from typing import Any, Protocol, final

import numpy as np
from numpy.typing import NDArray
from typing_extensions import TypeAlias

class _Tensor(Protocol):
    """Dense memory, which the caller keeps alive during the call."""

    def data_ptr(self) -> int: ...
    @property
    def nbytes(self) -> int: ...

# The activations' sizes as outer, channels, inner; then the dtypes of the activations, weight, bias, running mean and
# running variance: 0 float32, 1 float64, 2 bfloat16, 3 float16.
_Spec: TypeAlias = tuple[int, ...]
# The header, the member of a segment that may be tried first, and what to call for any other way or outcome.
_Peers: TypeAlias = tuple[bytes, _Member | None, Callable[[bytearray], NDArray[np.float64]]]
_Running: TypeAlias = tuple[_Tensor, _Tensor, _Tensor | None, float | None]  # mean, variance, counter, momentum
# y, bias, residual, and the activation's name and slope
_Epilogue: TypeAlias = tuple[_Tensor | None, _Tensor | None, _Tensor | None, tuple[str, float] | None]
_Sides: TypeAlias = tuple[tuple[int, int, int], ...]  # of each axis, outermost first: zeros, length, zeros

def forward(
    spec: _Spec,
    threads: int,
    x: _Tensor,
    mask: _Tensor | None,
    statistics: _Tensor | bytearray,
    peers: _Peers | None,
    weight: _Tensor | None,
    running: _Running | None,
    eps: float,
    epilogue: _Epilogue | None,
    /,
) -> None:
    """Write the group's float64 `statistics`, move the buffers and `normalize`. `mask` is boolean, [outer, inner]."""

def normalize(
    spec: _Spec, threads: int, x: _Tensor, mask: _Tensor | None, statistics: _Tensor | bytearray, epilogue: _Epilogue, /
) -> None:
    """y = activation(z), where z is (x - mean) * scale + bias, or zero under the mask, plus the residual."""

def differs(
    spec: _Spec, threads: int, x: _Tensor, mask: _Tensor | None, statistics: _Tensor | bytearray, epilogue: _Epilogue, /
) -> bool:
    """Whether y has other bits than z. That is rounded before the residual is added, as by two operators of torch."""

def backward(
    spec: _Spec,
    threads: int,
    x: _Tensor,
    mask: _Tensor | None,
    statistics: _Tensor | bytearray,
    peers: _Peers | None,
    epilogue: _Epilogue | None,
    dy: _Tensor,
    dz: _Tensor | None,
    dx: _Tensor | None,
    dweight: _Tensor | None,
    dbias: _Tensor | None,
    /,
) -> None:
    """Write the last four. Only `dx` takes an exchange.

    With an activation, `epilogue` is forward's, and `dz` takes the gradient of z; it may be `dy` or `dx` too. A ReLU's
    y stands in for z. Without y, z is worked out again.
    """

def checksum(spec: _Spec, threads: int, padded: _Tensor, sides: _Sides | None, /) -> int:
    """63 bits that change with the values or their order, but not with the threads or with zeros around them."""

def pad(spec: _Spec, threads: int, y: _Tensor, padded: _Tensor, sides: _Sides, /) -> None:
    """Write `y` with zeros around it."""

def copy_bias(spec: _Spec, bias: _Tensor, /) -> bytearray:
    """Its bytes, which the other functions take for a bias."""

def use_dlpack(table: object, classes: tuple[type, type], is_neg: Callable[[Any], bool], /) -> None:
    """From now on, read tensors of exactly these classes through their `__dlpack_c_exchange_api__`."""

def kind_of(x: object, residual: object, mask: object, /, *vectors: object) -> bytes | None:
    """All that the checks and the choice of a step depend on in these tensors, or Nones. That leaves out most sizes.

    None if DLPack cannot show one of them.
    """

def dense_sizes(channels_last: bool, dtype: int, x: object, /, *alike: object) -> tuple[int, int, int] | None:
    """Outer, channels and inner, if all but the Nones have this dtype and layout, one shape, values and no gaps."""

def instruction_set() -> str:
    """The one in use: "avx512", "avx2" or "baseline"."""

def _instruction_sets() -> list[str]:
    """Those that this CPU runs, best first."""

def _use_instruction_set(name: str, /) -> None: ...

@final
class _Member: ...

class _Wait(Protocol):
    def check(self, missing: Sequence[int], /) -> None: ...
    def lost(self, members: Sequence[int], /) -> BaseException: ...

SLOT_BYTES: int

def segment_bytes(size: int, /) -> int:
    """The length of a segment for `size` members."""

def attach(descriptor: int, index: int, size: int, last_round: int, /) -> _Member:
    """Join a segment. On success the member owns the descriptor."""

def allgather(
    member: _Member, payload: NDArray[Any], out: NDArray[Any], wait: _Wait, /
) -> tuple[list[int], list[bytes]] | None:
    """Fill `out`, or if the payloads differ in size, return each one's byte count and first bytes."""

def agree(member: _Member, header: NDArray[Any], /) -> bool:
    """Whether all members have soon sent these very bytes. If not, an `allgather` of them must follow."""

def last_post(member: _Member, /) -> tuple[int, int]:
    """The number of the member's latest round, modulo 2**32, and the bytes that it sent in it."""

def has_left(member: _Member, /) -> bool: ...
def detach(member: _Member, /) -> None: ...

"""What one rank sends for one layer.

A message is one vector of floats, of the same length in both directions:

    forward     header | count | mean (C)    | M2 (C)
    backward    header | 0     | sum dy (C)  | sum dy * (x - mean) (C)

Each header word is a whole number below 2**24, so it survives float32 on any device and through any runtime.
"""

from __future__ import annotations

import enum
import hashlib
import weakref
import zlib
from typing import Any, NamedTuple

import numpy as np

from .arrays import Array, namespace
from .backward import GradientSums
from .moments import Moments

_MAGIC = 0x53424E  # "SBN": tells a header from other traffic, and float32 from float64
_WORD_BYTES = 3
_WORD_LIMIT = 1 << 8 * _WORD_BYTES
_LABEL_BYTES = 45

CHECKED_WORDS = 9  # these must be equal on all ranks; the site and the label after them are for messages
HEADER_WORDS = CHECKED_WORDS + 1 + _LABEL_BYTES // _WORD_BYTES
COUNT = HEADER_WORDS
VECTORS = COUNT + 1
# Of the name that a call of such a function has in place of a layer's. That name tells its shape too.
FUNCTION_PREFIXES = MOMENTS_PREFIX, ALLGATHER_PREFIX = "moments ", "allgather "


class _Name(str):
    """Unlike a plain string it can be held weakly, and so goes with the last header that has it."""


# By digest, since a header carries only the end of a long name.
_full_names: weakref.WeakValueDictionary[int, _Name] = weakref.WeakValueDictionary()


class Direction(enum.IntEnum):
    FORWARD = 1
    BACKWARD = 2
    RECOMPUTED_FORWARD = 3
    BACKWARD_WITH_CREATE_GRAPH = 4
    SECOND_BACKWARD = 5
    MERGE_RUNNING_STATS = 6
    ALLGATHER = 7
    MOMENTS = 8
    RECOMPUTED_MOMENTS = 9


# Of these only the group's moments or sums are wanted, and no rank's own, so they may be merged on their way.
WITH_MOMENTS = frozenset({Direction.FORWARD, Direction.RECOMPUTED_FORWARD})
MERGEABLE = WITH_MOMENTS | {Direction.BACKWARD, Direction.BACKWARD_WITH_CREATE_GRAPH, Direction.SECOND_BACKWARD}


class Identity:
    """One layer, as its peers know it: by `name`, or failing that by `origin`, the line that built it."""

    __slots__ = ("calls", "in_groups", "is_found", "name", "origin")

    def __init__(self, name: str | None, origin: str = "") -> None:
        self.name = name
        self.origin = origin
        self.is_found = False  # whether nobody gave it that name
        self.calls = 0  # how often it has been called to synchronise, where a framework counts
        self.in_groups: dict[object, Any] = {}  # what its groups keep for it: its ordinal, and prepared headers

    def introduce(self, has_peers: bool) -> None:
        """Before its first message in a group. A framework's subclass may find its name then."""

    def __str__(self) -> str:
        return _describe_layer(self.name is not None, self.origin if self.name is None else self.name)


class Header(NamedTuple):
    direction: Direction
    needs_grad: bool
    width: int
    ordinal: int  # the layer's place among those that its group has synchronised, in order of first use
    # How often the layer has been called since the call that this message belongs to. It tells calls apart as a
    # serial number would, but is the same in every step, so that graphs can be replayed.
    age: int
    digest: int  # of the name; 0 for an unnamed layer
    label: str
    site: int = 0  # a hash of the origin, where the name was found: layers of two models may well have the same

    @classmethod
    def of(
        cls, identity: Identity, direction: Direction, needs_grad: bool, width: int, ordinal: int, age: int = 0
    ) -> Header:
        if identity.name is None:
            return cls(direction, needs_grad, width, ordinal, age, 0, identity.origin)
        hashed = hashlib.blake2b(identity.name.encode(), digest_size=2 * _WORD_BYTES).digest()
        digest = int.from_bytes(hashed, "little") or 1
        name = _full_names.setdefault(digest, _Name(identity.name))
        site = zlib.crc32(identity.origin.encode()) % _WORD_LIMIT if identity.is_found else 0
        return cls(direction, needs_grad, width, ordinal, age, digest, name, site)

    def encode(self) -> Array:
        label = self.label.encode()
        if len(label) > _LABEL_BYTES:
            label = b"..." + label[3 - _LABEL_BYTES :]
        checked = [
            _MAGIC,
            self.direction,
            self.needs_grad,
            self.ordinal % _WORD_LIMIT,
            self.age % _WORD_LIMIT,
            *divmod(self.width, _WORD_LIMIT),
            *divmod(self.digest, _WORD_LIMIT),
        ]
        return np.concatenate([np.array([*checked, self.site], np.float64), pack_bytes(label, _LABEL_BYTES)])

    @classmethod
    def decode(cls, words: Array) -> Header | None:
        """None if the words are not a header."""
        words = words[:HEADER_WORDS]
        if len(words) < HEADER_WORDS or words[0] != _MAGIC or not ((words >= 0) & (words < _WORD_LIMIT)).all():
            return None
        direction, needs_grad, ordinal, age, width_high, width, digest_high, digest = map(int, words[1:CHECKED_WORDS])
        if direction not in list(Direction):
            return None
        width += width_high * _WORD_LIMIT
        digest += digest_high * _WORD_LIMIT
        label = _full_names.get(digest) or unpack_bytes(words[CHECKED_WORDS + 1 :]).decode(errors="ignore")
        return cls(
            Direction(direction), bool(needs_grad), width, ordinal, age, digest, label, int(words[CHECKED_WORDS])
        )

    @classmethod
    def decode_bytes(cls, head: bytes) -> Header | None:
        """From the start of a message of unknown dtype."""
        for dtype in (np.dtype(np.float64), np.dtype(np.float32)):
            header = cls.decode(np.frombuffer(head, dtype, len(head) // dtype.itemsize))
            if header is not None:
                return header
        return None

    @property
    def checked(self) -> tuple[object, ...]:
        return self[:-2]

    def __str__(self) -> str:
        if self.direction is Direction.ALLGATHER:
            return f"allgather {self.label}"
        direction = self.direction.name.lower().replace("_", " ").replace("moments", "forward")
        return f"{_describe_layer(bool(self.digest), self.label)} ({direction})"


def _describe_layer(named: bool, label: str) -> str:
    if named:
        return label if label.startswith(FUNCTION_PREFIXES) else f"layer '{label}'"
    return f"the unnamed layer built at {label}" if label else "an unnamed layer"


def pack_bytes(data: bytes, capacity: int) -> Array:
    """Up to `capacity` bytes, a multiple of three, as words that are exact in float32."""
    octets = np.frombuffer(data.ljust(capacity, b"\0"), np.uint8).reshape(-1, _WORD_BYTES)
    return (octets * 256.0 ** np.arange(_WORD_BYTES)).sum(1)


def unpack_bytes(words: Array) -> bytes:
    octets = np.nan_to_num(words).clip(0, _WORD_LIMIT - 1).astype("<u4").view(np.uint8).reshape(-1, 4)
    return bytes(octets[:, :_WORD_BYTES].tobytes().rstrip(b"\0"))


def message_length(width: int) -> int:
    return VECTORS + 2 * width


def write_message(header: Array, count: Array, first: Array, second: Array) -> Array:
    """From vectors of one dtype, of which `count` has one item."""
    return namespace(first).concatenate((header, count, first, second))


def read_moments(rows: Array, width: int) -> Moments:
    """Views of the moments in gathered forward messages, with a leading rank axis."""
    return Moments(rows[:, COUNT], rows[:, VECTORS : VECTORS + width], rows[:, VECTORS + width :])


def read_gradient_sums(rows: Array, width: int) -> GradientSums:
    """Views of the sums in gathered backward messages, with a leading rank axis."""
    return GradientSums(rows[:, VECTORS : VECTORS + width], rows[:, VECTORS + width :])

"""A message in the form that an allreduce can add up. It is float64, and as long as the message itself.

    forward     checksum | count | count * mean (C) | M2 + count * mean**2 (C)
    backward    checksum | 0     | sum dy (C)       | sum dy * (x - mean) (C)

The checksum holds small whole numbers h, hashed from the header, and their squares, so that it adds up exactly. If a
rank finds that both sums are n times its own, then sum((h_r - h)**2) is zero, and every rank has sent its h. So all
ranks come to one verdict.
"""

from __future__ import annotations

import functools
import hashlib

import numpy as np

from .arrays import Array, at_least_one
from .message import CHECKED_WORDS, HEADER_WORDS
from .moments import Moments

_LABEL_HASHES = 2
CHECKSUM_WORDS = CHECKED_WORDS + 2 * _LABEL_HASHES  # the first stand for the checked words, and the rest for the label

_ROUNDING = 2.0**-53


@functools.lru_cache(maxsize=4096)
def checksum_of(header: bytes) -> Array:
    """What takes the place of these float64 words. A part of the header that holds a NaN matches nothing."""
    words, checksum = np.frombuffer(header), np.zeros(HEADER_WORDS)
    checksum[0] = 1
    checksum[1:CHECKED_WORDS] = hash_with_squares(words[:CHECKED_WORDS], CHECKED_WORDS // 2)
    checksum[CHECKED_WORDS:CHECKSUM_WORDS] = hash_with_squares(words[CHECKED_WORDS:], _LABEL_HASHES)
    return checksum


def matches(total: Array, header: bytes, addends: int) -> Array:
    """For each word of the checksum at the start of `total`, whether it is as if all had sent this header."""
    return total[:CHECKSUM_WORDS] == addends * checksum_of(header)[:CHECKSUM_WORDS]


def hash_with_squares(words: Array, count: int) -> Array:
    """`count` hashes, then their squares. With 16 bits, the squares of two million ranks stay below 2**53."""
    hashes = np.frombuffer(hashlib.blake2b(words.tobytes(), digest_size=2 * count).digest(), "<u2") + 0 * words.sum()
    return np.concatenate((hashes, hashes * hashes))


def as_addends(moments: Moments) -> Moments:
    """What a rank adds in the place of its moments."""
    weighted = moments.count * moments.mean
    return Moments(moments.count, weighted, moments.m2 + weighted * moments.mean)


def from_total(total: Moments, addends: int | Array) -> Moments:
    """The moments of the joined batch, from the sum of this many addends.

    M2 comes from a difference, and so loses as many of its 16 digits as mean**2 / variance has. What is no larger than
    the sum's rounding counts as zero, so that a constant channel has no spread.
    """
    count, weighted, squares = total
    mean = weighted / at_least_one(count)
    m2 = squares - weighted * mean
    return Moments(count, mean, m2 * (1 * (m2 > (addends + 4) * _ROUNDING * squares)))

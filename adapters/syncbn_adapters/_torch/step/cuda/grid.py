"""How the blocks of a pass share out an input. `Place` in passes.cu is the other side of this."""

from __future__ import annotations

import math
from typing import NamedTuple

THREADS = 256  # of every block; few, so that the one which waits for its peers finds room beside NCCL's
IN_FLIGHT = 4  # loads of a thread from each tensor
ARRIVALS = 4096  # counters in the scratch memory, one for each tile that has several parts
WIDEST_LOAD = 16  # bytes

_CACHE_LINE = 128  # bytes
_LONGEST_SUM = 1024  # rounds of loads that a thread adds up in float32
# Blocks for each multiprocessor, as yet untuned. Those of a channels-last sum leave more for the last one to add up.
_APPLYING, _SUMMING, _SUMMING_CHANNELS_LAST = 12, 8, 2
_MOST_CHECKSUM_BLOCKS = 1024


class Grid(NamedTuple):
    channels_last: bool
    pack: int  # values in a load
    tiles: int
    lanes: int
    summing_parts: int
    applying_parts: int


def share_out(sizes: tuple[int, int, int], item_bytes: int, is_aligned: bool, processors: int) -> Grid:
    outer, channels, inner = sizes
    is_last = inner == 1
    pack = math.gcd(channels if is_last else inner, WIDEST_LOAD // item_bytes if is_aligned else 1)
    columns, positions = (channels // pack, outer) if is_last else (channels, outer * inner // pack)
    fewest_lanes = _CACHE_LINE // (pack * item_bytes) if is_last else 1
    levels = min(THREADS // fewest_lanes, 1 << (max(positions - 1, 0) // IN_FLIGHT).bit_length())
    tiles = -(-columns // (THREADS // levels))
    lanes = -(-columns // tiles)
    rounds = max(1, positions // (THREADS // lanes * IN_FLIGHT))  # of loads, if one block had a whole tile

    def parts(for_each_processor: int) -> int:
        return min(rounds, -(-for_each_processor * processors // tiles))

    summing = max(parts(_SUMMING_CHANNELS_LAST if is_last else _SUMMING), -(-rounds // _LONGEST_SUM))
    return Grid(is_last, pack, tiles, lanes, summing if tiles <= ARRIVALS else 1, parts(_APPLYING))


def partial_sums_bytes(grid: Grid, real_bytes: int) -> int:
    """Room for a `MomentSums` of each lane of each block."""
    each = 8 + -(-3 * real_bytes * (grid.pack if grid.channels_last else 1) // 8) * 8
    return 0 if grid.summing_parts == 1 else grid.tiles * grid.summing_parts * grid.lanes * each


def checksum_blocks(nbytes: int) -> int:
    return max(1, min(_MOST_CHECKSUM_BLOCKS, nbytes // (THREADS * IN_FLIGHT * WIDEST_LOAD)))

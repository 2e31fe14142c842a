"""A checksum of a tensor's bits in ordinary operations, for a device that has no kernel for it.

Each run of words is multiplied by random 64-bit keys and added up, modulo 2**64. A word has 32 bits at most, so an edit
that knows nothing of the keys leaves a run's sum as it was once in 2**32 times or less.
"""

from __future__ import annotations

import functools

import numpy as np
import torch
from torch import Tensor

_RUN = 4096  # words
_RUNS_AT_ONCE = 1024  # so that the products take 32 MB at most


@functools.cache
def _keys(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.from_numpy(np.random.PCG64(0).random_raw(_RUN).view(np.int64)).to(device)


def checksum(tensor: Tensor) -> Tensor:
    """A vector. It goes through memory in order, so only tensors of one layout can be compared."""
    outermost_first = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    values = tensor.detach().permute(outermost_first).contiguous().view(-1)
    words, keys = values.view(torch.int16 if values.element_size() == 2 else torch.int32), _keys(tensor.device)
    whole = len(words) // _RUN * _RUN
    pieces = [*words[:whole].view(-1, _RUN).split(_RUNS_AT_ONCE), words[None, whole:]]
    return torch.cat([(piece * keys[: piece.shape[1]]).sum(1) for piece in pieces if piece.numel()])

"""Per-channel (count, mean, M2): taking them, merging them across ranks, and using them.

Nothing here branches on a value, so the same lines run eagerly, in a lazy graph and under `jit`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .arrays import Array, Channels, at_least_one, cast, namespace, widen


class Moments(NamedTuple):
    """A count and, per channel, the mean and M2 = sum((x - mean)**2). An empty batch is all zeros.

    The count is a scalar, though `merge_moments` also takes one for each channel.
    """

    count: Array
    mean: Array
    m2: Array

    @property
    def variance(self) -> Array:
        """The biased variance, which normalisation uses. NaN if M2 has overflowed, as inf would normalise to zero."""
        return self.m2 / at_least_one(self.count) + 0 * self.m2


class CentredSums(NamedTuple):
    """A count and, per channel, the sums of x - centre and of its square, for any centre that is near the mean."""

    count: Array
    centre: Array
    offsets: Array
    squares: Array

    @property
    def moments(self) -> Moments:
        offset = self.offsets / at_least_one(self.count)
        m2 = self.squares - offset * self.offsets
        return Moments(self.count, self.centre + offset, m2 * (1 * (m2 > 0)))

    def remainder(self, mean: Array) -> Array:
        """What the mean of `moments` has lost to rounding."""
        return self.centre - mean + self.offsets / at_least_one(self.count)


def local_moments(x: Array, *, axis: int = 1, mask: Array | None = None) -> Moments:
    """The moments of one rank's batch, in float32 or better.

    `axis` holds the channels. `mask` has the shape of `x` without that axis, and is True where a value counts.
    """
    channels = Channels(x, axis, mask)
    x = channels.keep(widen(x))
    total = channels.sum(x)
    count = channels.count(total)
    divisor = at_least_one(count)
    rough_mean = total / divisor
    # The second pass also measures what rounding cost the first.
    centred = channels.keep(x - channels.spread(rough_mean))
    mean = rough_mean + channels.sum(centred) / divisor
    centred = channels.keep(x - channels.spread(mean))
    return Moments(count, mean, channels.sum(centred * centred))


def merge_moments(parts: Moments | Sequence[Moments]) -> Moments:
    """The moments of the joined batch.

    `parts` is one `Moments` for each rank, or a single one whose fields have a leading rank axis, as an allgather
    leaves them. This is the pairwise update of Chan, Golub and LeVeque, applied to all parts at once:

        n = sum(n_r)      mean = sum(n_r * mean_r) / n      M2 = sum(M2_r + n_r * (mean_r - mean)**2)
    """
    if not isinstance(parts, Moments):
        parts = Moments(*stack_fields(parts))
    if parts.mean.ndim != 2:
        raise ValueError(
            f"expected means of shape (ranks, channels), got {tuple(parts.mean.shape)}; pass a list of Moments"
        )
    counts, count = parts.count[:, None] if parts.count.ndim == 1 else parts.count, parts.count.sum(0)
    return Moments(count, *merge_by_shares(parts._replace(count=counts), share_of(counts, count)))


def share_of(count: Array, total: Array) -> Array:
    return count / at_least_one(total)


def merge_by_shares(parts: Moments, shares: Array) -> tuple[Array, Array]:
    """The mean and M2. Apart, since the shares are the same for all channels, and a GPU is slow to divide."""
    counts, means = parts.count, parts.mean
    rough_mean = (shares * means).sum(0)
    # Without this correction equal means would not merge to themselves, and 1/sqrt(eps) would magnify the slip.
    mean = rough_mean + (shares * (means - rough_mean)).sum(0)
    offsets = means - mean
    return mean, (parts.m2 + counts * offsets * offsets).sum(0)


def local_remainder(x: Array, moments: Moments, *, axis: int = 1, mask: Array | None = None) -> Array:
    """The true mean of `x`, less its rounded one. It is tiny, but the weight gradient has it once for each value."""
    channels = Channels(x, axis, mask)
    return channels.sum(channels.keep(widen(x) - channels.spread(moments.mean))) / at_least_one(moments.count)


def merge_remainders(parts: Moments, remainders: Array, merged: Moments) -> Array:
    """That of the joined batch. `parts` and `remainders` have a leading rank axis."""
    shares = share_of(parts.count[:, None], merged.count)
    return (shares * (parts.mean - merged.mean + remainders)).sum(0)


def stack_fields(parts: Sequence[Sequence[Array]]) -> list[Array]:
    """Each field of the ranks' tuples, with a leading rank axis."""
    shapes = {tuple(part[-1].shape) for part in parts}
    if len(shapes) != 1:
        raise ValueError(f"expected one part or more, all of one width, got shapes {sorted(shapes)}")
    xp = namespace(parts[0][-1])
    return [xp.stack(field) for field in zip(*parts)]


def inverse_std(variance: Array, eps: float | Array) -> Array:
    """Zero where there is neither spread nor eps, as in torch, so that such a channel gives its bias."""
    total = variance + eps
    is_zero = 1 * (total == 0)  # as a number: XLA turns a product with a boolean into a choice, which would hide NaN
    return (1 - is_zero) / namespace(variance).sqrt(total + is_zero)


def normalize(
    x: Array,
    mean: Array,
    variance: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    axis: int = 1,
    mask: Array | None = None,
) -> Array:
    """(x - mean) / sqrt(variance + eps) * weight + bias, in the dtype of `x`. Masked positions give zero."""
    scale = inverse_std(widen(variance), eps)
    return scale_and_shift(x, mean, scale if weight is None else scale * weight, bias, Channels(x, axis, mask))


def scale_and_shift(x: Array, mean: Array, scale: Array, shift: Array | None, channels: Channels) -> Array:
    y = channels.keep(widen(x) - channels.spread(mean)) * channels.spread(scale)
    if shift is not None:
        y = y + channels.spread(shift)
    return cast(channels.keep(y), x.dtype)


def is_usable(moments: Moments) -> Array:
    """Whether a batch may enter the running statistics: two values or more, and finite in every channel."""
    return (moments.count > 1) & namespace(moments.mean).isfinite(moments.mean + moments.m2).all()


def cumulative_momentum(batches: Array) -> Array:
    """The weight that makes running statistics the plain average, after this many earlier batches."""
    return 1 / (batches + 1)


def blend_running_stats(
    running_mean: Array, running_var: Array, moments: Moments, momentum: float | Array
) -> tuple[Array, Array]:
    """The running statistics after a usable batch."""
    kept = 1 - momentum
    return (
        kept * running_mean + momentum * moments.mean,
        kept * running_var + momentum / at_least_one(moments.count - 1) * moments.m2,
    )


def update_running_stats(
    running_mean: Array, running_var: Array, moments: Moments, momentum: float | Array = 0.1
) -> tuple[Array, Array]:
    """The new running mean and unbiased variance; `momentum` is the weight of the new batch, as in torch.

    A batch with fewer than two values, or with an inf or NaN in any channel, returns the old ones.
    """
    usable, where = is_usable(moments), namespace(moments.mean).where
    mean, var = blend_running_stats(widen(running_mean), widen(running_var), moments, momentum)
    return (
        where(usable, cast(mean, running_mean.dtype), running_mean),
        where(usable, cast(var, running_var.dtype), running_var),
    )

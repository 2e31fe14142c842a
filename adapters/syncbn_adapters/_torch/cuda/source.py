"""The CUDA source of the per-channel kernels: loads, stores and the header guard, around the core's traced maths."""

from __future__ import annotations

import struct
from importlib.resources import files
from string import Template

from syncbn_core import GradientSums, Moments, merge_moments, reduce_gradient_sums
from syncbn_core.backward import gradient_factors
from syncbn_core.message import CHECKED_WORDS, COUNT, HEADER_WORDS, VECTORS
from syncbn_core.moments import blend_running_stats, inverse_std, is_usable

from .trace import Trace

_VECTOR = "Qq"  # address, is_double
_ROWS = "QqqQ"  # address, ranks, width, pinned headers

# Each kernel's one argument, field for field as in channels.cu.
ARGUMENTS = {
    "pack": struct.Struct("QQqdQ" + 2 * _VECTOR),
    "pool_moments": struct.Struct(_ROWS + 4 * _VECTOR + "Qdqd"),
    "pool_gradients": struct.Struct(_ROWS + 3 * _VECTOR),
}


def kernel_source() -> str:
    template = Template((files(__package__) / "channels.cu").read_text())
    layout = {"CHECKED_WORDS": CHECKED_WORDS, "HEADER_WORDS": HEADER_WORDS, "COUNT": COUNT, "VECTORS": VECTORS}
    return template.substitute(layout, MERGE=_merge(), NORMALIZE=_normalize(), BLEND=_blend(), FACTORS=_factors())


def _moments(trace: Trace) -> Moments:
    return Moments(*map(trace.value, ("count", "mean", "m2")))


def _merge() -> str:
    trace = Trace()
    parts = Moments(*map(trace.per_rank, ("rows.count(r)", "rows.first(r, c)", "rows.second(r, c)")))
    return trace.assign(**merge_moments(parts)._asdict())


def _normalize() -> str:
    trace = Trace()
    moments = _moments(trace)
    return trace.assign(invstd=inverse_std(moments.variance, trace.value("a.eps")), usable=is_usable(moments))


def _blend() -> str:
    trace = Trace()
    old_mean, old_var, momentum = map(trace.value, ("running_mean", "running_var", "momentum"))
    mean, var = blend_running_stats(old_mean, old_var, _moments(trace), momentum)
    return trace.assign(running_mean=mean, running_var=var)


def _factors() -> str:
    trace = Trace()
    sums = reduce_gradient_sums(GradientSums(trace.per_rank("rows.first(r, c)"), trace.per_rank("rows.second(r, c)")))
    factors = gradient_factors(sums, trace.value("count"), trace.value("invstd"), None)
    return trace.assign(mean_dy=factors.mean_dy, slope=factors.slope)

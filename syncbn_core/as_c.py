"""The per-channel maths as C functions, traced from the core itself, so that compiled code holds no second copy.

On a small layer, thirty array operations cost more than the passes over the activations. The extension includes this
text when it is built, and the CUDA kernels when they are first used. Each defines CORE, the functions' qualifiers.
"""

from __future__ import annotations

from . import message
from .backward import GradientSums, gradient_factors, reduce_gradient_sums
from .moments import (
    CentredSums,
    Moments,
    blend_running_stats,
    cumulative_momentum,
    inverse_std,
    is_usable,
    merge_by_shares,
    merge_moments,
    share_of,
)
from .summed import as_addends, from_total
from .trace import Trace

_ROWS = """
/* The gathered messages. */
typedef struct { const double *words; long long ranks, width; } Rows;
CORE const double *row(Rows rows, long long r) { return rows.words + r * (VECTORS + 2 * rows.width); }
"""
_COUNT, _FIRST, _SECOND = "row(rows, r)[COUNT]", "row(rows, r)[VECTORS + c]", "row(rows, r)[VECTORS + rows.width + c]"
_MOMENTS = "double count, double mean, double m2"


def c_source() -> str:
    layout = [
        f"#define {name} {getattr(message, name)}" for name in ("CHECKED_WORDS", "HEADER_WORDS", "COUNT", "VECTORS")
    ]
    return "\n".join([*layout, _ROWS, _merge(), _inverse_std(), _is_usable(), _momentum(), _blend(), _factors()])


def c_source_for_cuda() -> str:
    """It follows `c_source`."""
    return "\n".join([_moments_of_sums(), *_merge_in_stages(), _as_addends(), _from_total()])


def _moments(trace: Trace) -> Moments:
    return Moments(*map(trace.value, Moments._fields))


def _merge() -> str:
    trace = Trace()
    merged = merge_moments(Moments(*map(trace.per_rank, (_COUNT, _FIRST, _SECOND))))
    return trace.procedure("merge_moments", "Rows rows, long long c", **merged._asdict())


def _moments_of_sums() -> str:
    trace = Trace()
    _, mean, m2 = CentredSums(*map(trace.value, CentredSums._fields)).moments
    parameters = ", ".join(f"double {name}" for name in CentredSums._fields)
    return trace.procedure("moments_of_sums", parameters, mean=mean, m2=m2)


def _merge_in_stages() -> list[str]:
    total, share, merge = Trace(), Trace(), Trace()
    mean, m2 = merge_by_shares(Moments(*map(merge.per_rank, (_COUNT, _FIRST, _SECOND))), merge.per_rank("shares[r]"))
    return [
        total.function("total_count", "Rows rows", total.per_rank(_COUNT).sum(0)),
        share.function("share_of", "double count, double total", share_of(share.value("count"), share.value("total"))),
        merge.procedure("merge_by_shares", "Rows rows, const double *shares, long long c", mean=mean, m2=m2),
    ]


def _inverse_std() -> str:
    trace = Trace()
    invstd = inverse_std(_moments(trace).variance, trace.value("eps"))
    return trace.function("inverse_std", "double count, double m2, double eps", invstd)


def _is_usable() -> str:
    trace = Trace()
    return trace.function("is_usable", _MOMENTS, is_usable(_moments(trace)))


def _momentum() -> str:
    trace = Trace()
    return trace.function("cumulative_momentum", "double batches", cumulative_momentum(trace.value("batches")))


def _blend() -> str:
    trace = Trace()
    old_mean, old_var, momentum = map(trace.value, ("*running_mean", "*running_var", "momentum"))
    mean, var = blend_running_stats(old_mean, old_var, _moments(trace), momentum)
    return trace.procedure("blend_running_stats", f"{_MOMENTS}, double momentum", running_mean=mean, running_var=var)


def _factors() -> str:
    trace = Trace()
    sums = reduce_gradient_sums(GradientSums(trace.per_rank(_FIRST), trace.per_rank(_SECOND)))
    factors = gradient_factors(sums, trace.value("count"), trace.value("invstd"), None)
    parameters = "Rows rows, long long c, double count, double invstd"
    return trace.procedure("gradient_factors", parameters, mean_dy=factors.mean_dy, slope=factors.slope)


def _as_addends() -> str:
    trace = Trace()
    _, first, second = as_addends(_moments(trace))
    return trace.procedure("as_addends", _MOMENTS, first=first, second=second)


def _from_total() -> str:
    trace = Trace()
    total = Moments(*map(trace.value, ("total[COUNT]", "total[VECTORS + c]", "total[VECTORS + width + c]")))
    merged = from_total(total, trace.value("addends"))
    parameters = "const double *total, long long width, long long c, double addends"
    return trace.procedure("from_total", parameters, **merged._asdict())

"""The maths of synchronised batch norm, for NumPy, torch and JAX arrays alike. Imports no framework.

Forward: `local_moments` on each rank, an allgather of your own, `merge_moments`, `normalize`, `update_running_stats`.
Backward: `local_gradient_sums`, an allgather, `reduce_gradient_sums`, `input_gradient`.
"""

from .backward import GradientSums, input_gradient, local_gradient_sums, reduce_gradient_sums
from .errors import SyncError
from .moments import Moments, local_moments, merge_moments, normalize, update_running_stats

__all__ = [
    "GradientSums",
    "Moments",
    "SyncError",
    "input_gradient",
    "local_gradient_sums",
    "local_moments",
    "merge_moments",
    "normalize",
    "reduce_gradient_sums",
    "update_running_stats",
]

# Pickles and tracebacks then name the public path.
for _class in (GradientSums, Moments, SyncError):
    _class.__module__ = __name__

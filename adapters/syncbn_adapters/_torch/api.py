"""The names that every torch adapter has. A function that needs the adapter takes its layer class first."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Callable, TypeVar

from .call.modes import absent, unsynced
from .convert.fuse import fuse
from .convert.model import convert, revert
from .layer.module import Model, SyncBatchNorm
from .moments.function import moments
from .tools.describe import describe
from .tools.gather import allgather
from .tools.masked import masked
from .tools.merge import merge_running_stats
from .tools.recalibrate import recalibrate
from .tools.timings import timings
from .tools.uneven import until_all_done

if TYPE_CHECKING:
    from typing_extensions import Concatenate, ParamSpec

    _Rest = ParamSpec("_Rest")
_Result = TypeVar("_Result")


class AdapterLayer(SyncBatchNorm):
    """What an adapter subclasses, naming its runtime."""

    @classmethod
    def convert_sync_batchnorm(cls, module: Model, process_group: Any = None) -> Model:
        """torch's spelling of `convert`."""
        return convert(cls, module, process_group=process_group)


def _bound(function: Callable[Concatenate[Any, _Rest], _Result], layer: object) -> Callable[_Rest, _Result]:
    bound = functools.partial(function, layer)
    vars(bound).update(__name__=function.__name__, __doc__=function.__doc__)
    return bound


class Api:
    def __init__(self, layer: type[AdapterLayer]) -> None:
        layer.__doc__ = SyncBatchNorm.__doc__
        self.SyncBatchNorm, self.convert, self.revert, self.fuse = layer, _bound(convert, layer), revert, fuse
        self.absent, self.masked, self.unsynced, self.describe = absent, masked, unsynced, describe
        self.allgather, self.until_all_done = _bound(allgather, layer), _bound(until_all_done, layer)
        self.recalibrate, self.timings = _bound(recalibrate, layer), _bound(timings, layer)
        self.merge_running_stats, self.moments = _bound(merge_running_stats, layer), _bound(moments, layer)


def names_for(layer: type[AdapterLayer]) -> dict[str, Any]:
    """What an adapter's module holds. `names.pyi` shows the same to type checkers."""
    names = vars(Api(layer))
    return {**names, "__all__": sorted(names)}

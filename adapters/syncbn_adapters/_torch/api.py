"""The names that every torch adapter has. Those that depend on the runtime are written once, and bound by each."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from syncbn_core.scope import Scope

from .call.modes import absent, unsynced
from .convert import model as conversion
from .convert.fuse import fuse
from .convert.model import revert
from .layer import module
from .layer.module import Model
from .tools import gather, merge
from .tools import recalibrate as recalibration
from .tools import timings as timing
from .tools.describe import describe
from .tools.masked import masked
from .tools.timings import Timings
from .tools.uneven import Batch, UntilAllDone

__all__ = [
    "SyncBatchNorm",
    "absent",
    "allgather",
    "convert",
    "describe",
    "fuse",
    "masked",
    "merge_running_stats",
    "recalibrate",
    "revert",
    "timings",
    "unsynced",
    "until_all_done",
]


class AdapterLayer(module.SyncBatchNorm):
    """What an adapter subclasses, naming its runtime."""

    @classmethod
    def convert_sync_batchnorm(cls, module: Model, process_group: Any = None) -> Model:
        """torch's spelling of `convert`."""
        return conversion.convert(cls, module, process_group=process_group)


class Api:
    absent, describe, fuse = staticmethod(absent), staticmethod(describe), staticmethod(fuse)
    masked, revert, unsynced = staticmethod(masked), staticmethod(revert), staticmethod(unsynced)

    def __init__(self, layer: type[AdapterLayer]) -> None:
        layer.__doc__ = module.SyncBatchNorm.__doc__
        self.SyncBatchNorm = layer

    def convert(
        self,
        model: Model,
        *,
        scope: Scope | None = None,
        process_group: Any = None,
        exclude: str | Iterable[str] = (),
    ) -> Model:
        """Synchronise every batch norm layer of `model`, in place, changing nothing else. Returns `model`.

        Args:
            scope: as for `SyncBatchNorm`. With neither this nor `process_group`, a layer that already
                synchronises keeps its group.
            exclude: qualified names or globs of modules to leave alone, with all that they hold.

        A layer that cannot be synchronised gets a warning with its name.
        """
        return conversion.convert(self.SyncBatchNorm, model, scope=scope, process_group=process_group, exclude=exclude)

    def allgather(self, tensor: Tensor, *, scope: Scope, name: str | None = None) -> Tensor:
        """Every tensor of this rank's group, as [ranks, *tensor.shape] in rank order. It carries no gradient.

        All ranks of the group must give the same shape, dtype and `name`.
        """
        return gather.allgather(self.SyncBatchNorm._runtime, tensor, scope, name)

    def merge_running_stats(self, model: nn.Module, *, process_group: Any = None) -> None:
        """Give every rank of the job, or of `process_group`, the same running statistics, in place. All must call it.

        Each rank counts by the values that it has trained on, and the variance includes the spread of the ranks' means.
        Without `process_group`, a layer that has a group of its own stays within it.
        """
        merge.merge_running_stats(self.SyncBatchNorm._runtime, model, process_group)

    def until_all_done(self, batches: Iterable[Batch]) -> Iterable[tuple[Batch, float]]:
        """Each batch with a weight for its loss, until every rank of the job has run out. All ranks must loop over it.

        A rank that has run out gets its last batch again, inside `absent()`, with weight 0. The others get the job's
        size over the number of ranks that have data, so that averaged gradients are the average over those.
        Multiply every loss by the weight.
        """
        return UntilAllDone(self.SyncBatchNorm._runtime, batches)

    def recalibrate(
        self, model: nn.Module, batches: Iterable[Batch], *, forward: Callable[[Any, Batch], object] | None = None
    ) -> None:
        """Set the running statistics to those of all values that each layer sees in the batches of all ranks.

        All ranks must call it, each with any number of batches. Nothing else changes, and after an error nothing does.
        The other modules run as in evaluation, and layers that were frozen in training are left alone.

        Args:
            forward: runs one batch, as `forward(model, batch)`; by default that is `model(batch)`.
        """
        recalibration.recalibrate(self.SyncBatchNorm._runtime, model, batches, forward)

    def timings(self) -> AbstractContextManager[Timings]:
        """Measure each layer's waiting and computing in a block: `with timings() as timed`, then `print(timed)`."""
        return timing.timings(self.SyncBatchNorm._runtime)


def names_for(layer: type[AdapterLayer]) -> dict[str, Any]:
    """What an adapter's module holds."""
    api = Api(layer)
    return {"__all__": list(__all__), **{name: getattr(api, name) for name in __all__}}


if TYPE_CHECKING:  # the same, for `import *` to show a type checker
    SyncBatchNorm, _api = AdapterLayer, Api(AdapterLayer)
    allgather, convert, merge_running_stats = _api.allgather, _api.convert, _api.merge_running_stats
    recalibrate, timings, until_all_done = _api.recalibrate, _api.timings, _api.until_all_done

"""Synchronised batch norm over a runtime of your own, from a rank, a size and an allgather.

job = Job(comm.rank, comm.size, comm.allgather)
over_mpi = adapter("mpi", lambda: job)
model = over_mpi.convert(model)
"""

from __future__ import annotations

import re
from collections.abc import Callable
from urllib.parse import quote, unquote

from ._runtimes.plugin import Job, Plugin
from ._torch.api import AdapterLayer, Api

__all__ = ["Job", "adapter"]

Job.__module__ = __name__


class _Adapter(Api):
    """The names that an adapter's module has."""

    def __init__(self, name: str, current_job: Callable[[], Job | None]) -> None:
        self._plugin = Plugin(name, current_job)

        class SyncBatchNorm(AdapterLayer):
            # Pickles hold this name, which `__getattr__` below resolves. They would split it at a dot.
            __qualname__ = f"SyncBatchNorm[{quote(name, safe='').replace('.', '%2E')}]"
            _runtime = self._plugin

        super().__init__(SyncBatchNorm)


_adapters: dict[str, _Adapter] = {}


def adapter(name: str, current_job: Callable[[], Job | None]) -> _Adapter:
    """An object with the names of every torch adapter: `convert`, `SyncBatchNorm` and the rest.

    Args:
        name: what errors and pickles call this plugin. A second call with the same name returns the same adapter,
            whose layers follow the new `current_job` from then on.
        current_job: returns the same `Job` for as long as the job lasts, and None before it starts. Every training
            call of a layer asks, so it should be quick.
    """
    if not isinstance(name, str):
        raise TypeError(f"adapter got name={name!r}; pass a string, such as 'mpi'")
    if not name:
        raise ValueError("adapter got an empty name; pass one for errors and pickles to use, such as 'mpi'")
    if not callable(current_job):
        raise TypeError(
            f"adapter got a {type(current_job).__name__} as current_job; pass a function that returns the Job, "
            "such as `lambda: job`"
        )
    if name not in _adapters:
        _adapters[name] = _Adapter(name, current_job)
    _adapters[name]._plugin.current_job = current_job
    return _adapters[name]


def _runtimes() -> list[Plugin]:
    return [made._plugin for made in _adapters.values()]


def __getattr__(attribute: str) -> type[AdapterLayer]:
    """A plugin's layer class, by the name that it has in a pickle."""
    match = re.fullmatch(r"SyncBatchNorm\[(.+)\]", attribute)
    if match is None:
        raise AttributeError(f"module {__name__!r} has no attribute {attribute!r}")
    name = unquote(match[1])
    if name not in _adapters:  # not an AttributeError, whose text pickle would replace
        raise RuntimeError(
            f"this model has layers of syncbn's plugin {name!r}, which this process has not set up. Call "
            f"syncbn_adapters.plugin.adapter({name!r}, current_job) before loading it; to load it with no job, pass "
            "`lambda: None`."
        )
    return _adapters[name].SyncBatchNorm

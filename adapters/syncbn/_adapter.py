"""The adapter behind `import syncbn`. Its runtime is whichever of the other adapters' is running."""

from __future__ import annotations

import functools
import importlib
import sys

from syncbn_adapters import plugin
from syncbn_adapters._sync.setup.launcher import find_launch
from syncbn_adapters._torch.api import AdapterLayer, names_for
from syncbn_core import SyncError
from syncbn_core.collective import Runtime, UsersGroup, World
from syncbn_core.scope import ScopeInForce

# Each adapter, after a module that the script must have imported for its runtime to be running.
_ADAPTERS = (
    ("torch", "torch_distributed"),
    ("torch_xla", "xla"),
    ("horovod.torch.mpi_ops", "horovod"),
    ("byteps.torch.ops", "byteps"),
)
_INIT_CALLS = {"horovod": "hvd.init()", "byteps": "bps.init()"}  # for a script that has not even imported them


@functools.cache
def _runtime_of(adapter: str) -> Runtime:
    runtime: Runtime = importlib.import_module(f"syncbn_adapters.{adapter}").SyncBatchNorm._runtime
    return runtime


def _loaded() -> list[Runtime]:
    runtimes = [_runtime_of(adapter) for module, adapter in _ADAPTERS if sys.modules.get(module) is not None]
    return runtimes + plugin._runtimes()


def _running() -> tuple[Runtime, World] | tuple[None, None]:
    running = [(runtime, world) for runtime in _loaded() if (world := runtime.world()) is not None]
    if len(running) > 1 and running[0][0].name == "torch_distributed":
        import torch.distributed as dist

        if dist.get_backend() == "xla":  # one job, which has two names
            del running[0]
    if len(running) > 1:
        names = [runtime.name for runtime, _ in running]
        imports = " or ".join(f"`from syncbn_adapters.{name} import convert`" for name in names if " " not in name)
        raise SyncError(
            f"`import syncbn` cannot tell which runtime to synchronise over, as {' and '.join(names)} are initialised. "
            f"Take its names from one adapter instead, as in {imports or 'what plugin.adapter() returned'}."
        )
    return running[0] if running else (None, None)


def _launchers_adapter() -> str:
    launch = find_launch()
    return (launch and launch.adapter) or "torch_distributed"


class WhicheverRuns(Runtime):
    """While none does, errors name the runtime that the launcher expects."""

    def world(self) -> World | None:
        return _running()[1]

    def running(self) -> Runtime:
        return _running()[0] or self

    @property
    def name(self) -> str:  # type: ignore[override]
        runtime = _running()[0]
        return _launchers_adapter() if runtime is None else runtime.name

    @property
    def init_call(self) -> str:  # type: ignore[override]
        return _INIT_CALLS.get(self.name) or self._likeliest().init_call

    @property
    def default_scope(self) -> ScopeInForce:  # type: ignore[override]
        return self._likeliest().default_scope

    def describe(self, process_group: object) -> UsersGroup | None:
        if type(process_group).__module__.startswith("horovod."):  # a process set may be made before hvd.init()
            return _runtime_of("horovod").describe(process_group)
        return self._likeliest().describe(process_group)

    def process_group_of(self, given: UsersGroup) -> object | None:
        return self._likeliest().process_group_of(given)

    def _likeliest(self) -> Runtime:
        return _running()[0] or _runtime_of("torch_distributed")


class SyncBatchNorm(AdapterLayer):
    __module__ = "syncbn"  # pickles hold it
    _runtime = WhicheverRuns()


NAMES = names_for(SyncBatchNorm)

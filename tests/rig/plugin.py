"""Runs each test that takes a `job` argument on every rank of a real cluster.

pytest itself is no rank. It starts a cluster with the runtime's launcher, keeps it from test to test, and tells the
ranks which function to call. `--driver` names the module that knows the runtime: see `torch_driver` for what it holds.
A test module that needs particular drivers lists them in `DRIVERS` instead.
"""

import importlib
import itertools
from typing import NamedTuple

import pytest

from tests.rig.cluster import Cluster

SWEEPS = {
    "kernels": ("SYNCBN_KERNELS", ["native", "aten", "portable"]),
    "transport": ("SYNCBN_TRANSPORT", ["auto", "runtime"]),
}
_CLUSTER = pytest.StashKey()


class Placement(NamedTuple):
    layout: str
    variables: dict
    driver: str


def pytest_addoption(parser):
    parser.addoption("--driver", default="tests.rig.torch_driver", help="the module that launches the ranks")


def pytest_generate_tests(metafunc):
    if "job" not in metafunc.fixturenames:
        return
    own = getattr(metafunc.module, "DRIVERS", [])
    placements = [placed for name in own or [metafunc.config.option.driver] for placed in _place(metafunc, name)]
    prefixes = {name: [name.rpartition(".")[2].removesuffix("_driver")] for name in own}
    ids = ["-".join([*prefixes.get(driver, []), layout, *values.values()]) for layout, values, driver in placements]
    metafunc.parametrize("job", placements, ids=ids)


def _place(metafunc, driver_name):
    driver = importlib.import_module(driver_name)
    layout, sweep = (metafunc.definition.get_closest_marker(name) for name in ("layout", "sweep"))
    sweeps = {**SWEEPS, **getattr(driver, "SWEEPS", {})}
    axes = [sweeps[axis] for axis in sweep.args] if sweep else []
    return [
        Placement(name, {variable: value for (variable, _), value in zip(axes, values)}, driver_name)
        for name in (layout.args if layout else driver.LAYOUTS)
        for values in itertools.product(*(values for _, values in axes))
    ]


def _placement(item):
    return getattr(item, "callspec", None) and item.callspec.params.get("job")


def pytest_collection_modifyitems(items):
    # One cluster runs at a time, so keep its tests together.
    items.sort(key=lambda item: [getattr(_placement(item), field, "") for field in ("driver", "layout")])


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    placement = _placement(pyfuncitem)
    if not isinstance(placement, Placement):
        return None
    config = pyfuncitem.config
    cluster = config.stash.get(_CLUSTER, None)
    if cluster is None or (cluster.driver, cluster.layout) != (placement.driver, placement.layout):
        _stop(config)
        cluster = config.stash[_CLUSTER] = Cluster(placement.driver, placement.layout)
    module = ".".join(pyfuncitem.path.relative_to(config.rootpath).with_suffix("").parts)
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames if name != "job"}
    try:
        failure = cluster.run(module, pyfuncitem.originalname, arguments, placement.variables)
    except BaseException:
        _stop(config)
        raise
    if failure or pyfuncitem.get_closest_marker("disposable"):
        _stop(config)
    if failure:
        pytest.fail(failure, pytrace=False)
    return True


def pytest_sessionfinish(session):
    _stop(session.config)


def _stop(config):
    cluster = config.stash.get(_CLUSTER, None)
    config.stash[_CLUSTER] = None
    if cluster is not None:
        cluster.stop()

"""Runs each test that takes a `job` argument on every rank of a real cluster.

pytest itself is no rank. It starts a cluster with the runtime's launcher, keeps it from test to test, and tells the
ranks which function to call. `--driver` names the module that knows the runtime: see `torch_driver` for what it holds.
A test module that needs particular drivers lists them in `DRIVERS` instead.

By default, things that cannot affect each other are varied one at a time. `--full` crosses everything.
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
    parser.addoption("--full", action="store_true", help="run every test on every layout, kernel set and transport")


def pytest_generate_tests(metafunc):
    if "job" not in metafunc.fixturenames:
        return
    own = getattr(metafunc.module, "DRIVERS", [])
    placements = [placed for name in own or [metafunc.config.option.driver] for placed in _place(metafunc, name)]
    prefixes = {name: [name.rpartition(".")[2].removesuffix("_driver")] for name in own}
    ids = ["-".join([*prefixes.get(driver, []), layout, *values.values()]) for layout, values, driver in placements]
    metafunc.parametrize("job", placements, ids=ids)


def _place(metafunc, driver_name):
    driver, full = importlib.import_module(driver_name), metafunc.config.option.full
    layout, sweep = (metafunc.definition.get_closest_marker(name) for name in ("layout", "sweep"))
    layouts = layout.args if layout else [*driver.LAYOUTS, *(getattr(driver, "MORE_LAYOUTS", []) if full else [])]
    sweeps = {**SWEEPS, **getattr(driver, "SWEEPS", {})}
    axes = {axis: sweeps[axis] for axis in (sweep.args if sweep else [])}
    # Every kernel set sends the same messages, so the others need only one way of carrying them.
    layouts_for_kernels = [] if _moves_bytes_only(driver_name) else layouts if layout else layouts[:1]
    placements = []
    for name, *values in itertools.product(layouts, *(values for _, values in axes.values())):
        varied = [axis for axis, value in zip(axes, values) if value != axes[axis][1][0]]
        if full or "kernels" not in varied or (varied == ["kernels"] and name in layouts_for_kernels):
            variables = {variable: value for (variable, _), value in zip(axes.values(), values)}
            placements.append(Placement(name, variables, driver_name))
    return placements


def _moves_bytes_only(driver_name):
    return getattr(importlib.import_module(driver_name), "MOVES_BYTES_ONLY", False)


def _is_spared(item):
    driver = item.config.option.driver
    marker, placement = item.get_closest_marker("layer_only"), _placement(item)
    for spared in item.iter_markers("full_only"):
        has_kernels = not spared.kwargs or placement.variables["SYNCBN_KERNELS"] == spared.kwargs["kernels"]
        if has_kernels and (not spared.args or spared.args[0] in driver.split(".")):
            return True
    return marker and marker.args != (False,) and placement and _moves_bytes_only(placement.driver)


def _placement(item):
    return getattr(item, "callspec", None) and item.callspec.params.get("job")


def pytest_collection_modifyitems(config, items):
    if not config.option.full:
        config.hook.pytest_deselected(items=list(filter(_is_spared, items)))
        items[:] = itertools.filterfalse(_is_spared, items)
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

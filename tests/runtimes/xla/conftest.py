"""Runs each test that takes a `replica` argument on four replicas at once."""

import os

import pytest


def pytest_configure():
    if os.environ.get("PJRT_DEVICE") != "CPU" or not os.environ.get("TPU_SKIP_MDS_QUERY"):
        raise pytest.UsageError("run these tests with tests/runtimes/xla/run, which keeps torch_xla off the network")


@pytest.fixture
def replica(monkeypatch):
    """Only a name, which `pytest_pyfunc_call` fills in. It clears the user's own settings."""
    for variable in list(os.environ):
        if variable.startswith(("BYTEPS_", "SYNCBN_")):
            monkeypatch.delenv(variable)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    names = pyfuncitem._fixtureinfo.argnames
    if "replica" not in names:
        return None
    from tests.runtimes.xla.replicas import run_on_replicas  # imports torch_xla, so only after the check above

    run_on_replicas(pyfuncitem.obj, **{name: pyfuncitem.funcargs[name] for name in names if name != "replica"})
    return True

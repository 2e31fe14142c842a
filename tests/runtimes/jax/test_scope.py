"""axis_index_groups in one process. test_processes.py has several nodes."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from syncbn_adapters.jax import axis_index_groups
from tests.runtimes.jax.cases import line_of_devices

ALONE = [[0], [1], [2], [3]]


@pytest.mark.parametrize(
    ("scope", "groups"),
    [(None, None), ("node", None), ("global", None), (0, None), (4, None), (2, [[0, 1], [2, 3]]), (1, ALONE)],
)
def test_scopes(scope, groups):
    assert axis_index_groups(line_of_devices(), scope=scope) == groups
    assert axis_index_groups(jax.devices(), scope=scope) == groups


def test_one_axis_of_several():
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"))
    assert axis_index_groups(mesh, "data", scope=1) == [[0], [1]]
    assert axis_index_groups(mesh, ("data", "model"), scope=2) == [[0, 1], [2, 3]]
    for name in (None, "typo"):
        with pytest.raises(ValueError, match="pass the batch axis"):
            axis_index_groups(mesh, name)


def test_the_skip_flag_wins(monkeypatch):
    monkeypatch.setenv("BYTEPS_SKIP_SYNC_BN", " Yes ")
    assert axis_index_groups(jax.devices(), scope="global") == ALONE


def test_the_scope_variable(monkeypatch):
    monkeypatch.setenv("SYNCBN_SCOPE", "2")
    assert axis_index_groups(jax.devices()) == [[0, 1], [2, 3]]
    assert axis_index_groups(jax.devices(), scope=1) == ALONE
    with pytest.raises(ValueError, match="SYNCBN_SCOPE=2 does not divide"):
        axis_index_groups(jax.devices()[:3])


def test_a_bad_flag(monkeypatch):
    monkeypatch.setenv("BYTEPS_SYNC_BN_GLOBAL", "maybe")
    with pytest.raises(ValueError, match="BYTEPS_SYNC_BN_GLOBAL='maybe'"):
        axis_index_groups(jax.devices())


@pytest.mark.parametrize(
    ("scope", "error", "text"), [(3, ValueError, "1, 2, 4"), ("rack", ValueError, "unknown"), (True, TypeError, "bool")]
)
def test_a_bad_scope(scope, error, text):
    with pytest.raises(error, match=text):
        axis_index_groups(jax.devices(), scope=scope)


@pytest.mark.parametrize("devices", ["data", [], [0, 1]])
def test_bad_devices(devices):
    with pytest.raises(TypeError, match="list of devices"):
        axis_index_groups(devices)

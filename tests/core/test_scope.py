"""Flags, scopes, headers and the clock of a wait."""

import time

import numpy as np
import pytest

from syncbn_core import SyncError, collective
from syncbn_core.message import Direction, Header, Identity
from syncbn_core.scope import check_scope, partition, resolve_scope
from syncbn_core.settings import read_settings


@pytest.mark.parametrize(
    ("text", "scope"),
    [(text, "global") for text in ("1", "TRUE", " yes", "On ")]
    + [(t, "node") for t in ("0", "False", "no", "OFF", " ")],
)
def test_flag_spellings(monkeypatch, text, scope):
    monkeypatch.setenv("BYTEPS_SYNC_BN_GLOBAL", text)
    assert resolve_scope(None, read_settings()) == scope


@pytest.mark.parametrize(
    ("variable", "text"),
    [
        ("BYTEPS_SYNC_BN_GLOBAL", "ture"),
        ("BYTEPS_SKIP_SYNC_BN", "2"),
        ("SYNCBN_DEBUG", "y"),
        ("SYNCBN_KERNELS", "cuda"),
        ("SYNCBN_TRANSPORT", "shm"),
        *(("SYNCBN_TIMEOUT", text) for text in ("soon", "0", "-1", "nan", "inf")),
    ],
)
def test_a_misspelt_variable_is_shown_with_its_value(monkeypatch, variable, text):
    monkeypatch.setenv(variable, text)
    with pytest.raises(ValueError, match=f"{variable}='{text}'.*set it to"):
        read_settings()


@pytest.mark.parametrize(
    ("scope", "groups"),
    [
        ("global", [(0, 1, 2, 3, 4, 5)]),
        (0, [(0, 1, 2, 3, 4, 5)]),
        ("node", [(0, 2, 5), (1, 3), (4,)]),
        (np.int64(3), [(0, 1, 2), (3, 4, 5)]),
    ],
)
def test_partition(scope, groups):
    assert partition(check_scope(scope), "babacb") == groups


def test_a_group_size_that_does_not_divide():
    with pytest.raises(ValueError, match=r"scope=4 does not divide the job's 6 ranks; choose one of 1, 2, 3, 6"):
        partition(4, "aaaaaa")


@pytest.mark.parametrize(
    ("scope", "error"), [("local", ValueError), (-1, ValueError), (True, TypeError), (2.0, TypeError)]
)
def test_a_bad_scope(scope, error):
    with pytest.raises(error, match=f"{scope}.*pass 'node', 'global' or a number"):
        check_scope(scope)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("identity", [Identity("глава.bn"), Identity("x" * 200), Identity(None, "model.py:3")], ids=str)
def test_a_header_survives_the_wire(identity, dtype):
    header = Header.of(identity, Direction.BACKWARD, True, 2**24 + 3, 41)
    assert Header.decode_bytes(header.encode().astype(dtype).tobytes()) == header


def test_other_traffic_is_not_taken_for_a_header():
    assert Header.decode_bytes(np.random.default_rng(0).bytes(512)) is None
    assert Header.decode_bytes(b"") is None


def test_a_wait_reports_each_minute_and_ends_at_the_time_limit(monkeypatch, caplog):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    wait = collective.Wait("layer 'bn' (forward)", 4, (4, 5, 6), timeout=150)
    for now[0] in (59, 60, 61, 120):
        wait.check([2])
    assert [record.getMessage().split(".")[0] for record in caplog.records] == [
        f"syncbn: rank 4 has waited {seconds} s for rank 6 in layer 'bn' (forward)" for seconds in (60, 120)
    ]
    now[0] = 150
    with pytest.raises(SyncError, match=r"for its group \(ranks 4, 5, 6\).*SYNCBN_TIMEOUT"):
        wait.check()

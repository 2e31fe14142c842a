"""Flags, scopes, headers and the clock of a wait."""

import os
import re
import time
from typing import Literal, get_args

import numpy as np
import pytest

from syncbn_core import SyncError, collective
from syncbn_core.message import Direction, Header, Identity
from syncbn_core.scope import Scope, check_scope, find_surprise, partition, resolve_scope
from syncbn_core.settings import find_misspellings, read_settings


@pytest.fixture(autouse=True)
def no_flags(monkeypatch):
    for variable in list(os.environ):
        if variable.startswith(("BYTEPS_", "SYNCBN_")):
            monkeypatch.delenv(variable)


@pytest.mark.parametrize(
    ("text", "scope"),
    [(text, "global") for text in ("1", "TRUE", " yes", "On ")]
    + [(text, "node") for text in ("0", "False", "no", "OFF")]
    + [(" ", "auto")],
)
def test_flag_spellings(monkeypatch, text, scope):
    monkeypatch.setenv("BYTEPS_SYNC_BN_GLOBAL", text)
    assert resolve_scope(None, read_settings(), "auto") == scope


@pytest.mark.parametrize(
    ("text", "scope"), [("node", "node"), (" Global ", "global"), ("0", "global"), ("1", 1), ("16", 16), ("", "global")]
)
def test_the_scope_variable_yields_to_an_argument_and_to_the_skip_flag(monkeypatch, text, scope):
    monkeypatch.setenv("SYNCBN_SCOPE", text)
    assert resolve_scope(None, read_settings()) == scope
    assert resolve_scope(4, read_settings()) == 4
    monkeypatch.setenv("BYTEPS_SKIP_SYNC_BN", "1")
    assert resolve_scope(None, read_settings()) == 1


@pytest.mark.parametrize(
    ("text", "flag", "scope"), [("global", "1", "global"), ("0", "on", "global"), ("node", "0", "node")]
)
def test_the_scope_variable_may_repeat_the_flag(monkeypatch, text, flag, scope):
    monkeypatch.setenv("BYTEPS_SYNC_BN_GLOBAL", flag)
    without = read_settings()
    monkeypatch.setenv("SYNCBN_SCOPE", text)
    assert resolve_scope(None, read_settings()) == scope
    assert read_settings().shared() == without.shared()


@pytest.mark.parametrize(("text", "flag"), [("node", "1"), ("2", "yes"), ("global", "0"), ("2", "off")])
def test_the_scope_variable_may_not_contradict_the_flag(monkeypatch, text, flag):
    monkeypatch.setenv("SYNCBN_SCOPE", text)
    monkeypatch.setenv("BYTEPS_SYNC_BN_GLOBAL", flag)
    with pytest.raises(
        ValueError, match=f"SYNCBN_SCOPE='{text}' contradicts BYTEPS_SYNC_BN_GLOBAL='{flag}'.*unset one"
    ):
        read_settings()


@pytest.mark.parametrize(
    ("variable", "text", "advice"), [("SYNCBN_SCOPE", "node", "global"), ("BYTEPS_SYNC_BN_GLOBAL", "0", "1")]
)
def test_node_scope_warns_only_if_it_leaves_every_rank_alone(monkeypatch, variable, text, advice):
    monkeypatch.setenv(variable, text)
    assert f"Set {variable}={advice} " in find_surprise("node", [(0,), (1,)], read_settings())
    for scope, groups in [("node", [(0, 1), (2, 3)]), ("node", [(0, 1), (2,)]), ("node", [(0,)]), (1, [(0,), (1,)])]:
        assert find_surprise(scope, groups, read_settings()) is None


@pytest.mark.parametrize(("nodes", "groups"), [("aab", [(0, 1), (2,)]), ("abc", [(0, 1, 2)])])
def test_the_default_of_byteps_is_the_node_unless_every_rank_is_alone_there(nodes, groups):
    assert partition("auto", nodes) == groups


def test_unknown_variables_are_found_with_the_nearest_known_one(monkeypatch):
    for name in ("SYNCBN_SCOP", "BYTEPS_SYNC_BN_GLOBL", "SYNCBN_NODE", "SYNCBN_CFLAGS", "BYTEPS_LOCAL_RANK"):
        monkeypatch.setenv(name, "1")
    named = [re.findall(r"[A-Z_]{6,}", text) for text in find_misspellings()]
    assert named == [["BYTEPS_SYNC_BN_GLOBL", "BYTEPS_SYNC_BN_GLOBAL"], ["SYNCBN_SCOP", "SYNCBN_SCOPE"]]


def test_the_type_of_a_scope_admits_no_other_text():
    assert get_args(Scope) == (Literal["node", "global"], int)


@pytest.mark.parametrize(
    ("variable", "text"),
    [
        ("BYTEPS_SYNC_BN_GLOBAL", "ture"),
        ("BYTEPS_SKIP_SYNC_BN", "2"),
        ("SYNCBN_DEBUG", "y"),
        ("SYNCBN_KERNELS", "cuda"),
        ("SYNCBN_TRANSPORT", "shm"),
        *(("SYNCBN_SCOPE", text) for text in ("local", "true", "-2", "2.0", "²", "1000000000")),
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

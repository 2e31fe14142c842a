"""That the benchmark runs, and that the manual shows its stored figures. No time is judged here."""

import json
import os
import subprocess
import sys

import pytest

from benchmarks import publish
from benchmarks.launch import ALLOCATORS, under_allocator
from benchmarks.rows import WORKS
from tests.rig.cluster import ROOT, clean_environment

STALE = "run `python -m benchmarks.publish`"


@pytest.fixture
def results():
    return json.loads(publish.RESULTS.read_text(encoding="utf-8"))


@pytest.mark.parametrize("page", publish.PAGES, ids=lambda page: page.name)
def test_the_manual_shows_the_stored_figures(page, results):
    text = page.read_text(encoding="utf-8")
    assert publish.with_figures(text, results) == text, STALE
    results["rows"]["channels-last"]["kept"]["results"]["syncbn"]["median_ms"] *= 2
    assert publish.with_figures(text, results) != text


def test_the_chart_was_drawn_from_the_stored_figures(results):
    assert publish.digest(results).encode() in publish.CHART.read_bytes(), STALE
    both = publish.digest(results) + publish.digest(json.loads(publish.NETWORKS.read_text(encoding="utf-8")))
    assert both.encode() in publish.GAIN_CHART.read_bytes(), STALE


def test_the_stored_figures_cover_every_row(results):
    for name, work in WORKS.items():
        titles = {allocator: row["work"] for allocator, row in results["rows"][name].items()}
        assert titles == dict.fromkeys(ALLOCATORS, work.title), "run `make bench-docs`"


@pytest.mark.parametrize(("allocator", "expected"), [("kept", "268435456"), ("default", None)])
def test_the_allocator_does_not_depend_on_the_callers_variables(monkeypatch, allocator, expected):
    monkeypatch.setenv("MALLOC_TOP_PAD_", "4096")
    with under_allocator(allocator) as starter:
        assert starter.submit(os.getenv, "MALLOC_TOP_PAD_").result() == expected


def test_a_quick_run_of_one_row(tmp_path):
    output = tmp_path / "cpu.json"
    options = [
        "--only",
        "fixed-cost",
        "--contenders",
        "syncbn",
        "--allocator",
        "kept",
        "--rounds",
        "2",
        "--seconds",
        "0",
    ]
    command = [sys.executable, "-m", "benchmarks.cpu", *options, "--output", output]
    subprocess.run(command, cwd=ROOT, env=clean_environment(), check=True, timeout=200)
    [(name, races)] = json.loads(output.read_text())["rows"].items()
    assert (name, list(races), races["kept"]["rounds"]) == ("fixed-cost", ["kept"], 2)
    assert list(races["kept"]["results"]) == ["plain", "syncbn"]

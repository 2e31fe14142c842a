"""Importing loads what it must and no more, and says how to get what is missing."""

import ast
import collections
import graphlib
import importlib.util
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

FRAMEWORKS = {"torch", "jax", "mxnet", "horovod", "byteps", "torch_xla", "mpi4py"}


def run(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    ("modules", "expected"),
    [
        ("syncbn_core, syncbn_adapters, syncbn_adapters._sync.setup.groups, syncbn_adapters._cli", set()),
        ("syncbn_adapters.torch_distributed", {"torch"}),
        ("syncbn; syncbn.patch()", set()),
        ("syncbn; syncbn.patch(); syncbn.convert", {"torch"}),
    ],
)
def test_what_an_import_loads(modules, expected):
    # The misspelt flag shows that no variable is read at import.
    result = run(f"import os, sys; os.environ['BYTEPS_SYNC_BN_GLOBAL'] = 'ture'; import {modules}; print(*sys.modules)")
    assert result.returncode == 0, result.stderr
    assert FRAMEWORKS & set(result.stdout.split()) == expected
    assert "torch._dynamo" not in result.stdout.split()


def test_a_checkout_that_is_not_installed_knows_its_version():
    sources = Path(__file__).parents[2] / "adapters"
    code = "import syncbn_adapters; print(syncbn_adapters.__version__)"
    # -S leaves out site-packages, and with it every framework and our own metadata.
    result = subprocess.run([sys.executable, "-S", "-c", code], cwd=sources, capture_output=True, text=True, timeout=60)
    assert re.match(r"\d+\.\d+\.\d+", result.stdout), result.stderr


def test_the_package_imports_from_a_zip(tmp_path):
    archive = shutil.make_archive(tmp_path / "syncbn", "zip", Path(__file__).parents[2] / "adapters", "syncbn_adapters")
    result = run(
        f"import sys; sys.path.insert(0, {archive!r}); import syncbn_adapters.torch_distributed as a; print(a)"
    )
    assert archive in result.stdout, result.stderr


def import_graph(root):
    """For each file under `root`, the files there that it imports, at any depth of indentation."""
    root = Path(__file__).parents[2] / root
    paths = {
        ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in root.rglob("*.py")
    }
    graph = collections.defaultdict(set)
    for path in paths.values():
        package = ".".join(path.relative_to(root.parent).parts[:-1])
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                graph[path] |= {paths.get(f"{source}.{alias.name}") or paths.get(source) for alias in node.names}
        graph[path] -= {None, path}  # the compiled extension has no such file
    assert sum(map(len, graph.values())) > len(graph)
    return graph


def assert_no_circle(graph):
    graphlib.TopologicalSorter(graph).prepare()  # names the circle, if there is one


def between_folders(files):
    folders = collections.defaultdict(set)
    for path, imported in files.items():
        if path.name != "__main__.py":  # which nothing imports
            folders[path.parent] |= {other.parent for other in imported} - {path.parent}
    return folders


@pytest.mark.parametrize("root", ["syncbn_core", "adapters/syncbn_adapters"])
def test_imports_run_one_way_between_files(root):
    assert_no_circle(import_graph(root))


def test_imports_run_one_way_between_all_folders():
    assert_no_circle(between_folders(import_graph("adapters/syncbn_adapters")))


def test_a_missing_framework_says_how_to_get_it():
    result = run("import sys; sys.modules['torch'] = None; import syncbn_adapters.torch_distributed")
    assert "ImportError: syncbn needs torch" in result.stderr and "pip install torch" in result.stderr


@pytest.mark.parametrize("adapter", ["horovod", "byteps", "xla", "mxnet", "jax"])
def test_a_missing_runtime_says_how_to_get_it(monkeypatch, adapter):
    for framework in FRAMEWORKS - {"torch"}:
        monkeypatch.setitem(sys.modules, framework, None)
    with pytest.raises(ImportError, match=r"(?i)install"):
        __import__(f"syncbn_adapters.{adapter}")


def test_the_example_in_the_cores_manual_runs_without_a_framework():
    page = (Path(__file__).parents[2] / "docs/core.md").read_text()
    result = run(page.split("```python")[1].split("```")[0] + "import sys; print(*sys.modules)")
    assert result.returncode == 0, result.stderr
    assert not FRAMEWORKS & set(result.stdout.split())

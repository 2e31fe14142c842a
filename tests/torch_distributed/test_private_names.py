"""What torch does not publish is used in `compat.py` alone, and cannot break the import."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

PACKAGE = Path(__file__).parents[2] / "adapters/syncbn_adapters"
COMPAT = PACKAGE / "_torch/common/compat.py"
MEMBERS = {
    name
    for thing in (
        torch.Tensor,
        nn.SyncBatchNorm(1),
        nn.parallel.DistributedDataParallel,
        torch.distributed.ProcessGroup,
        torch.autograd.graph.Node,
        torch.ones(1, requires_grad=True).sin().grad_fn,
    )
    for name in dir(thing)
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names(source):
    """Those that are reached from an import of torch, and those that its tensors, modules, groups or nodes have."""
    nodes, roots, found = list(ast.walk(ast.parse(source))), set(), []
    for node in nodes:
        for alias in node.names if isinstance(node, (ast.Import, ast.ImportFrom)) else ():
            path = f"{getattr(node, 'module', '') or ''}.{alias.name}".strip(".").split(".")
            if path[0] == "torch":
                roots.add(alias.asname or alias.name.split(".")[0])
                found += path
    for node in nodes:
        if isinstance(node, ast.Attribute):
            root = ast.unparse(node).split(".")[0]
            found += [node.attr] if root in roots or (node.attr in MEMBERS and root != "self") else []
        elif isinstance(node, ast.Constant) and node.value in MEMBERS:
            found.append(node.value)
    return set(filter(is_private, found))


def test_only_compat_uses_them():
    assert {"_version", "_forward_hooks", "_higher_order_ops", "_world", "_compiled_call_impl"} <= private_names(
        COMPAT.read_text()
    )
    files = [path for path in PACKAGE.rglob("*.py") if path != COMPAT and not {"_jax", "_mxnet"} & set(path.parts)]
    assert {path.name: names for path in files if (names := private_names(path.read_text()))} == {}


def test_a_torch_without_them_imports_and_says_what_is_missing():
    paths = re.findall(r'_private\(\s*"([\w.]+)"', COMPAT.read_text())
    code = f"""
import torch, torch._dynamo  # which needs some of them itself
for path in {[path for path in paths if is_private(path.split(".")[-1]) or path.startswith("_C")]}:
    owner, _, name = ("torch." + path).rpartition(".")
    if not path.startswith("Tensor"):  # a built-in class keeps its methods
        delattr(eval(owner), name)
from syncbn_adapters.torch_distributed import SyncBatchNorm
print("imported")
SyncBatchNorm(3)(torch.randn(2, 3))
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert len(paths) > 10 and result.stdout == "imported\n", result.stderr
    assert re.search(r"needs torch\._C\._\w+, which torch .* lacks. Upgrade syncbn", result.stderr), result.stderr

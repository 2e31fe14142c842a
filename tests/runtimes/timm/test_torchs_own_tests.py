"""The tests of SyncBatchNorm that come with torch, under `patch`. Their source is moved to CPU as it is loaded."""

import ast
import os
import sys
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import syncbn

pytestmark = pytest.mark.layout("2")

SOURCE = Path(torch.__file__).parent / "testing/_internal/distributed/distributed_test.py"


def their_tests():
    """Without the one that torch itself skips as failing."""
    functions = [node for node in ast.walk(ast.parse(SOURCE.read_text())) if isinstance(node, ast.FunctionDef)]
    return [
        function.name
        for function in functions
        if function.name.startswith("test_")
        and "SyncBatchNorm" in ast.unparse(function)
        and not any("unittest.skip(" in ast.unparse(decorator) for decorator in function.decorator_list)
    ]


class OnCpu(ast.NodeTransformer):
    def visit_FunctionDef(self, node):
        if node.name.startswith("test_"):
            node.decorator_list = []  # they ask for GPUs
        return self.generic_visit(node)

    def visit_Call(self, node):
        self.generic_visit(node)
        if ast.unparse(node.func) == "torch.cuda.set_device":
            return ast.Constant(None)
        if isinstance(node.func, ast.Attribute) and node.func.attr == "cuda":
            return node.func.value
        node.keywords = [word for word in node.keywords if word.arg not in ("device", "device_ids")]
        return node


def their_case():
    names = vars(sys.modules.setdefault("torchs_tests", types.ModuleType("torchs_tests")))  # they pickle their models
    exec(compile(ast.fix_missing_locations(OnCpu().visit(ast.parse(SOURCE.read_text()))), SOURCE, "exec"), names)
    from torch.testing._internal.common_utils import TestCase

    class Case(names["DistributedTest"]._DistTestBase, TestCase):
        rank, world_size = dist.get_rank(), dist.get_world_size()

        def _barrier(self, **_):
            dist.barrier()

    return Case


@pytest.mark.disposable  # torch's test utilities change its global settings
def test_all_twelve_pass(job, tmp_path):
    os.environ.update(BACKEND="gloo", WORLD_SIZE="2", TEMP_DIR=str(tmp_path))
    case, names = their_case(), their_tests()
    assert len(names) == 12
    with syncbn.patch():
        for name in names:
            torch.manual_seed(0)
            getattr(case(name), name)()

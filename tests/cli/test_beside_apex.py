"""Apex's extension is called `syncbn` too. A stand-in imports it as `apex.parallel` does."""

import subprocess
import sys
import sysconfig

import pytest

from tests.rig.cluster import ROOT
from tests.rig.command import run

EXTENSION = """
#include <Python.h>
static PyObject *answer(PyObject *module, PyObject *nothing) { return PyLong_FromLong(42); }
static PyMethodDef methods[] = {{"welford_mean_var", answer, METH_NOARGS}, {NULL}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "syncbn", NULL, -1, methods};
PyMODINIT_FUNC PyInit_syncbn(void) { return PyModule_Create(&module); }
"""
APEX = """
try:
    import syncbn
except ImportError:
    result = "in Python"
else:
    result = syncbn.welford_mean_var()
"""


@pytest.mark.parametrize("has_extension", [True, False])
def test_apex_and_we_both_work(tmp_path, has_extension):
    (tmp_path / "site/apex").mkdir(parents=True)
    (tmp_path / "site/apex/parallel.py").write_text(APEX)
    if has_extension:
        library = tmp_path / f"site/syncbn{sysconfig.get_config_var('EXT_SUFFIX')}"
        command = ["cc", "-shared", "-fPIC", "-I", sysconfig.get_path("include"), "-o", library, "-xc", "-"]
        subprocess.run(command, input=EXTENSION, text=True, check=True)
    (tmp_path / "site/syncbn").symlink_to(ROOT / "adapters/syncbn")  # in one folder, as pip leaves them
    code = "import apex.parallel, syncbn; print(apex.parallel.result, syncbn.patch.__name__)"
    done = run(sys.executable, "-c", code, cwd=tmp_path, PYTHONPATH="site")
    assert done.stdout == f"{42 if has_extension else 'in Python'} patch\n", done.stderr

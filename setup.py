"""Builds the optional C extension. Everything else about the package is in pyproject.toml."""

import os
import sys
import sysconfig
from glob import glob

from setuptools import Extension, setup

SOURCES = "adapters/syncbn_adapters/_native"
# No -march: the instruction set is chosen at run time. No -ffast-math: NaN and the order of sums matter.
FLAGS = ["-std=gnu11", "-O3", "-g0", "-ffp-contract=fast", "-fvisibility=hidden", "-pthread"]

extension = Extension(
    "syncbn_adapters._native._extension",
    sources=sorted(glob(f"{SOURCES}/*.c")),
    depends=sorted(glob(f"{SOURCES}/*.h")),
    define_macros=[("Py_LIMITED_API", "0x03090000"), ("_GNU_SOURCE", "1")],
    # These follow CFLAGS, and so override it. A debugging build overrides them in turn with SYNCBN_CFLAGS.
    extra_compile_args=FLAGS + os.environ.get("SYNCBN_CFLAGS", "").split(),
    extra_link_args=["-pthread"],
    libraries=["dl"] if sys.platform == "linux" else [],
    py_limited_api=True,
    optional=True,
)

if sysconfig.get_config_var("Py_GIL_DISABLED"):  # Free-threaded Python lacks this stable ABI.
    setup()
else:
    setup(
        ext_modules=[extension],
        exclude_package_data={"": ["*.c", "*.h"]},
        options={"bdist_wheel": {"py_limited_api": "cp39"}},
    )

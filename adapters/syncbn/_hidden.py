"""Apex's layer imports an extension that is also called `syncbn`, and which this package hides."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from types import FrameType, ModuleType


@functools.cache
def hidden_extension() -> ModuleType | None:
    paths = (os.path.join(folder, f"syncbn{suffix}") for folder in sys.path for suffix in EXTENSION_SUFFIXES)
    path = next(filter(os.path.isfile, paths), None)
    # It enters itself in sys.modules, so it needs another name. Python finds its function by the last part of that.
    spec = None if path is None else importlib.util.spec_from_file_location(f"{__name__}.syncbn", path)
    if spec is None or spec.loader is None:
        return None
    extension = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(extension)
    return extension


def refuse_apex_without_its_extension(package: FrameType) -> None:
    """It takes this import to mean that the extension was built. After an ImportError it uses its layer in Python."""
    importer = package.f_back
    while importer is not None and importer.f_code.co_filename.startswith("<frozen importlib"):
        importer = importer.f_back
    if importer is not None and importer.f_globals.get("__name__") == "apex.parallel" and hidden_extension() is None:
        raise ModuleNotFoundError("Apex was built without its extension `syncbn`", name="syncbn")

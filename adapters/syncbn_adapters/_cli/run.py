"""`syncbn run`, up to the point where this process becomes the script's."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Sequence
from typing import NoReturn

from .._patch.run import Marker, Run
from .._sync.setup.launcher import is_first_rank


def find_mistake(target: str, is_module: bool) -> str | None:
    if not is_module and not os.path.exists(target):
        return f"there is no script {target!r} in {os.getcwd()}; give its path, or -m and the name of a module"
    if sys.flags.ignore_environment or sys.flags.no_site:
        return "Python was started with -E, -I or -S, under which nothing can be patched; leave that flag out"
    return None


def run_script(arguments: Sequence[str], is_module: bool, options: frozenset[str]) -> NoReturn:
    marker = Marker.make() if is_first_rank() else Marker(os.getpid())
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]  # as multiprocessing does
    if getattr(sys.stdout, "write_through", False):  # torchrun passes -u, which those leave out
        flags.append("-u")
    for option, value in sys._xoptions.items():  # those know only some
        flags.append(f"-X{option}" if value is True else f"-X{option}={value}")
    command = [sys.executable, *flags, "-m" if is_module else "--", *arguments]
    os.execve(sys.executable, command, Run(marker, options).environment())

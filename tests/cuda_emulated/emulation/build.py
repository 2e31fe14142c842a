"""Compiling C++ for the host, once for each text: the ranks and later runs share the result."""

import fcntl
import hashlib
import os
import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent  # a rank comes here through a link
BUILT = HERE.parents[2] / "build" / "cuda_emulated"


def shared_library(sources, headers, flags=(), libraries=(), search=()):
    """The path of the library made of these texts, which may include these headers from this folder.

    The flags of `search` name folders, and do not count: environments with the same torch share one library.
    """
    compiler = [os.environ.get("CXX", "c++"), "-fPIC", f"-I{HERE}", *flags]
    inputs = [*sources, *((HERE / name).read_text() for name in headers), *compiler, *libraries]
    compiler += search
    library = BUILT / f"{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}.so"
    BUILT.mkdir(parents=True, exist_ok=True)
    with open(library.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            files = [library.with_suffix(f".{number}.cc") for number in range(len(sources))]
            for file, source in zip(files, sources):
                file.write_text(source)
            objects, unfinished = [file.with_suffix(".o") for file in files], library.with_suffix(".part")
            _run_together([[*compiler, "-c", file, "-o", made] for file, made in zip(files, objects)])
            _run_together([[*compiler, "-shared", *objects, *libraries, "-o", unfinished]])
            unfinished.rename(library)
    return library


def _run_together(commands):
    running = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for command in commands]
    errors = [process.communicate()[1] for process in running]
    if any(process.returncode for process in running):
        raise RuntimeError("the emulation's C++ did not compile:\n" + "".join(errors)[:3000])

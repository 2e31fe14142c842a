"""`syncbn run` puts this folder on PYTHONPATH, so Python runs this file as it starts, in the script's workers too.

It loads no module that Python has not, since that would hide one of the same name beside the script. So the patch
waits for a framework to be imported.
"""

import atexit
import os
import sys

_FOLDER = os.path.dirname(__file__)
_ours = [entry for entry in sys.path if _FOLDER in (entry, os.path.dirname(entry))]
sys.path[:] = [entry for entry in sys.path if entry not in _ours]
_options = next((os.path.basename(entry) for entry in _ours if entry != _FOLDER), "")


def _call(function: str) -> None:
    from importlib import import_module, util

    if util.find_spec("syncbn_adapters"):  # the script may also start the Python of another environment
        getattr(import_module("syncbn_adapters._patch.run"), function)(_options)


class _FirstFramework:
    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name not in ("torch", "horovod", "byteps"):
            return None
        from importlib.util import find_spec

        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]  # type: ignore[comparison-overlap]
        _call("begin")
        return find_spec(name)


if "torch" in sys.modules:  # by a .pth file
    _call("begin")
else:
    sys.meta_path.insert(0, _FirstFramework())  # type: ignore[arg-type]
if _options.startswith(f"{os.getpid()}-"):
    atexit.register(_call, "end")

# The environment may have a file of this name itself, which this one has hidden.
_this = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ModuleNotFoundError as error:
    if error.name != "sitecustomize":
        raise
    sys.modules["sitecustomize"] = _this

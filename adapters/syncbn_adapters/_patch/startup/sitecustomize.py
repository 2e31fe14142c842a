"""`syncbn run` puts this folder on PYTHONPATH, so Python runs this file as it starts, in the script's workers too."""

import importlib.util
import os
import sys

sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]

if importlib.util.find_spec("syncbn_adapters"):  # the script may also start the Python of another environment
    importlib.import_module("syncbn_adapters._patch.run").begin()

# The environment may have a file of this name itself, which this one has hidden.
_this = sys.modules.pop("sitecustomize")
if importlib.util.find_spec("sitecustomize"):
    importlib.import_module("sitecustomize")
else:
    sys.modules["sitecustomize"] = _this

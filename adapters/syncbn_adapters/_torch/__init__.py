"""The one torch layer that all torch adapters share."""

from syncbn_core.require import require

require("torch", "Install it with `pip install torch`.")

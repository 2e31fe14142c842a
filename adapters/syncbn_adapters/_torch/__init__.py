"""The one torch layer that all torch adapters share."""

from .._require import require

require("torch", "Install it with `pip install torch`.")

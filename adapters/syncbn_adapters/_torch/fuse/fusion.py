"""What `fuse` has asked of a layer, and what has come of it."""

from __future__ import annotations

import warnings

from ..common.activation import Activation

IN_A_GRAPH = "it is under torch.compile"  # why a layer cannot watch its output


class FusedModel:
    """Shared by the layers of one call of `fuse`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_settled = False  # one of them has joined, or it has been said that none did


class Fusion:
    def __init__(self, recompute: bool, model: FusedModel | None = None) -> None:
        self.recompute, self._model = recompute, model
        # Of its latest call.
        self.activation: Activation | None = None
        self.taken_by: str | None = None
        # These two tell whether a device may be asked late about a write to its output.
        self.has_stepped = False
        self.was_written_to = False

    def note(self, taken_by: str | None, activation: Activation | None = None) -> None:
        self.taken_by, self.activation = taken_by, activation
        if activation is not None and self._model is not None:
            self._model.is_settled = True

    def note_unwatched(self, obstacle: str, activation: Activation | None = None) -> None:
        self.note(None if activation is not None else f"not followed: {obstacle}", activation)

    def note_first_backward(self) -> None:
        self.has_stepped, model = True, self._model
        if model is not None and not model.is_settled:
            model.is_settled = True
            warnings.warn(
                f"fuse joined no layer of this {model.name} with an activation; print describe(model) to see what "
                "took their outputs instead",
                stacklevel=2,
            )

"""The layer as one node of a torch.fx graph, as torch's own layers are. The graph then calls it, synchronised."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.fx import Proxy

from ..common.compat import has_forward_hooks


def record_call(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """fx keeps only classes of torch.nn whole, and has already stepped into this one, whose input is a Proxy."""
    proxy: Proxy = args[0]
    tracer: Any = proxy.tracer
    path = tracer.path_of_module(layer)
    if not path:
        raise TypeError("torch.fx cannot trace a synchronised layer by itself; put it in an nn.Sequential")
    if has_forward_hooks(layer):
        raise TypeError(
            f"torch.fx has traced the hooks of layer '{path}', which would then run twice. Register them after "
            "tracing, or trace first and then convert() the GraphModule."
        )
    given = {name: value for name, value in kwargs.items() if value is not None or name not in ("mask", "residual")}
    return tracer.create_proxy("call_module", path, args, given)

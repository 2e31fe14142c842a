"""The function that `__torch_function__` is handed."""

from __future__ import annotations

import sys
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType
from typing import Any

from torch import Tensor
from torch.overrides import handle_torch_function

_BUILT_IN = (BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType)


def _is_torchs(function: object) -> bool:
    """By its code, since a wrapper may have copied its name."""
    if isinstance(function, FunctionType):
        return str(function.__globals__.get("__name__")).startswith("torch.")
    return isinstance(function, _BUILT_IN)


def as_called(function: Any) -> Any:
    """For a `__torch_function__` to call first.

    torch looks the function up by name. If the program has put a wrapper there, that is what we are handed, though it
    is already running and has called the original. To call it again would apply it twice.
    """
    if _is_torchs(function):
        return function
    caller = sys._getframe(2)
    if caller.f_code is not handle_torch_function.__code__:
        name = next((name for name, method in vars(Tensor).items() if method is function), "")
        return getattr(Tensor.__base__, name, function)
    frame: Any = caller.f_back
    code, values = frame.f_code, frame.f_locals
    if code.co_freevars or not _is_torchs(original := FunctionType(code, frame.f_globals)):
        return function
    # Its defaults went with the function object, but the call has values for them all.
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    original.__defaults__ = tuple(values[name] for name in names[: code.co_argcount])
    original.__kwdefaults__ = {name: values[name] for name in names[code.co_argcount :]}
    return original


def name_of(function: Any) -> str:
    """As "relu_" or "shape" if it is torch's. Anyone else's gets a name that is none of those."""
    name = getattr(function, "__name__", type(function).__name__)
    if not _is_torchs(function):
        return f"{getattr(function, '__module__', None)}.{name}"
    return str(getattr(function.__self__, "__name__", name) if name == "__get__" else name)

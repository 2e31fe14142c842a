"""The call that `__torch_function__` is handed, as the program made it."""

from __future__ import annotations

from types import (
    BuiltinFunctionType,
    FrameType,
    FunctionType,
    MethodDescriptorType,
    MethodWrapperType,
    WrapperDescriptorType,
)
from typing import Any

from torch import Tensor
from torch.overrides import handle_torch_function

_BUILT_IN = (BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType)
_HANDED_ON_AS_ANOTHER = {"grad_variables"}  # of torch.autograd.backward


def _is_torchs(function: object) -> bool:
    """By its code, since a wrapper may have copied its name."""
    if isinstance(function, FunctionType):
        return str(function.__globals__.get("__name__")).startswith("torch.")
    return isinstance(function, _BUILT_IN)


def as_called(caller: FrameType, function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The function and its keywords, for a `__torch_function__` whose frame lies on `caller`.

    torch looks the function up by name. If the program has put a wrapper there, that is what we are handed, though it
    is already running and has called the original. To call it again would apply it twice.

    And some functions forget to hand on an argument, as `F.l1_loss` does its `weight`.
    """
    if caller.f_code is not handle_torch_function.__code__:
        if _is_torchs(function):
            return function, kwargs
        name = next((name for name, method in vars(Tensor).items() if method is function), "")
        return getattr(Tensor.__base__, name, function), kwargs
    frame: Any = caller.f_back
    code = frame.f_code
    if not _is_torchs(function) and not code.co_freevars:
        # Its defaults went with the function object, but the call has values for them all.
        original = FunctionType(code, frame.f_globals, None, (None,) * code.co_argcount)
        function = original if _is_torchs(original) else function
    if getattr(function, "__code__", None) is not code:
        return function, kwargs
    names = code.co_varnames[min(len(args), code.co_argcount) : code.co_argcount + code.co_kwonlyargcount]
    forgotten = [name for name in names if name not in kwargs and name not in _HANDED_ON_AS_ANOTHER]
    return function, {**kwargs, **{name: frame.f_locals[name] for name in forgotten}} if forgotten else kwargs


def name_of(function: Any) -> str:
    """As "relu_" or "shape" if it is torch's. Anyone else's gets a name that is none of those."""
    name = getattr(function, "__name__", type(function).__name__)
    if not _is_torchs(function):
        return f"{getattr(function, '__module__', None)}.{name}"
    return str(getattr(function.__self__, "__name__", name) if name == "__get__" else name)

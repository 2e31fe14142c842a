"""The call that `__torch_function__` is handed, as the program made it."""

from __future__ import annotations

import functools
import sys
from types import (
    BuiltinFunctionType,
    CodeType,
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


_names_of_torchs: dict[object, str] = {}


def _name_if_torchs(function: Any) -> str | None:
    """As "relu_" or "shape". A Python function is known by its code, since a wrapper may have copied its name."""
    is_python = isinstance(function, FunctionType)
    if not (
        str(function.__globals__.get("__name__")).startswith("torch.") if is_python else isinstance(function, _BUILT_IN)
    ):
        return None
    name = function.__name__
    name = str(getattr(function.__self__, "__name__", name) if name == "__get__" else name)
    if not (is_python and function.__closure__):  # which may be made for each call, and hold its tensors
        _names_of_torchs[function] = name
    return name


@functools.lru_cache
def _keywords(code: CodeType, positional: int) -> frozenset[str]:
    names = code.co_varnames[min(positional, code.co_argcount) : code.co_argcount + code.co_kwonlyargcount]
    return frozenset(names) - _HANDED_ON_AS_ANOTHER


def as_called(caller: FrameType, function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, str, dict[str, Any]]:
    """The function, its name and its keywords, for a `__torch_function__` whose frame lies on `caller`.

    Some of torch's functions forget to hand on an argument, as `F.l1_loss` does its `weight`.
    """
    frame = caller.f_back if caller.f_code is handle_torch_function.__code__ else None
    name = _names_of_torchs.get(function) or _name_if_torchs(function)
    if name is None:
        function = _behind_a_wrapper(function, frame)
        own_name = getattr(function, "__name__", type(function).__name__)
        name = _name_if_torchs(function) or f"{getattr(function, '__module__', None)}.{own_name}"
    code = getattr(function, "__code__", None)
    if frame is not None and code is frame.f_code and (forgotten := _keywords(code, len(args)).difference(kwargs)):
        kwargs = {**kwargs, **{keyword: frame.f_locals[keyword] for keyword in forgotten}}
    return function, name, kwargs


def _behind_a_wrapper(function: Any, frame: FrameType | None) -> Any:
    """torch looks a function up by name. If the program has put a wrapper there, that is what we are handed.

    But it is already running and has called the original, in `frame` if that is Python, so it must not be called again.
    """
    if frame is None:
        name = next((name for name, method in vars(Tensor).items() if method is function), "")
        return getattr(Tensor.__base__, name, function)
    code = frame.f_code
    if code.co_freevars or not str(frame.f_globals.get("__name__")).startswith("torch."):
        return function
    return _function_of(code, frame.f_globals["__name__"])


@functools.cache
def _function_of(code: CodeType, module: str) -> FunctionType:
    """Its defaults went with the function object, but the call has values for them all."""
    return FunctionType(code, vars(sys.modules[module]), None, (None,) * code.co_argcount)

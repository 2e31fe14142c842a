"""Finding chains in a module's own methods, and compiling those methods again to run them as chains.

    out = self.bn(self.conv(x))
    out = self.act(out)                 becomes       out = self._syncbn_chain((self.bn, self.act), self.conv(x))

The proof is local to those lines, so control flow and other calls of either module do not matter.
"""

from __future__ import annotations

import ast
import functools
import linecache
import warnings
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any, Union

from ..common.activation import recognise

NORM, IDENTITY, ACTIVATION = "norm", "identity", "activation"  # the roles of a module's children; pickles hold them
RUN_CHAIN = "_syncbn_chain"

Site = list[Union[str, Callable[..., Any]]]  # a chain, as names of children and as functions


def rewrite(method: FunctionType, roles: Mapping[str, str]) -> tuple[FunctionType, list[Site]]:
    """The method's new form and its chains. There are none if its source cannot be found, or is not what it runs."""
    code = method.__code__
    if not code.co_argcount or not any(roles.get(name) == NORM for name in code.co_names):
        return method, []
    try:
        # The whole file, since how a function compiles depends on what is around it.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they were given when it was imported
            tree = ast.parse("".join(linecache.getlines(code.co_filename, method.__globals__)))
            definition = next((node for node in ast.walk(tree) if _defines(node, code)), None)
            if definition is None or _compile(tree, code) != code:
                return method, []
            sites = _Joiner(method, definition, roles).run()
            if not sites:
                return method, []
            new_code = _compile(ast.fix_missing_locations(tree), code)
    except SyntaxError:
        return method, []
    new = FunctionType(new_code, method.__globals__, None, method.__defaults__, method.__closure__)
    new.__kwdefaults__ = method.__kwdefaults__
    functools.update_wrapper(new, method)
    return new, sites


def _defines(node: ast.AST, code: CodeType) -> bool:
    if not isinstance(node, ast.FunctionDef) or node.name != code.co_name:
        return False
    return (node.decorator_list[0] if node.decorator_list else node).lineno == code.co_firstlineno


def _compile(tree: ast.Module, like: CodeType) -> Any:
    codes = _codes_within(compile(tree, like.co_filename, "exec", dont_inherit=True))
    return next((c for c in codes if (c.co_name, c.co_firstlineno) == (like.co_name, like.co_firstlineno)), None)


def _codes_within(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _codes_within(constant)


def _is_simple_call(node: ast.AST | None) -> bool:
    """Of one argument, to something that takes no work to look up."""
    if not isinstance(node, ast.Call) or node.keywords or len(node.args) != 1 or isinstance(node.args[0], ast.Starred):
        return False
    return bool(_dotted(node.func))


def _dotted(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Attribute) and (owner := _dotted(node.value)):
        return [*owner, node.attr]
    return [node.id] if isinstance(node, ast.Name) else []


class _Joiner(ast.NodeTransformer):
    """What it takes a name for is only a guess at what is worth a chain: `run_chain` looks at the objects."""

    def __init__(self, method: FunctionType, definition: ast.AST, roles: Mapping[str, str]) -> None:
        self._code, self._globals = method.__code__, method.__globals__
        self._definition = definition
        self._roles = roles
        self._self = self._code.co_varnames[0]
        self._nodes = list(ast.walk(definition))
        self._sites: list[Site] = []

    def run(self) -> list[Site]:
        if all(isinstance(use.ctx, ast.Load) for use in self._uses(self._self)):
            self.generic_visit(self._definition)
        return self._sites

    def _uses(self, name: str) -> list[ast.Name]:
        return [node for node in self._nodes if isinstance(node, ast.Name) and node.id == name]

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)):
            return node  # its `self` may be another
        calls = self._chain_ending_in(node, ACTIVATION)
        if not calls:
            return self.generic_visit(node)
        self._sites.append([self._callee(call)[1] for call in calls])
        run = ast.Attribute(ast.Name(self._self, ast.Load()), RUN_CHAIN, ast.Load())
        chain = ast.Tuple([call.func for call in calls], ast.Load())
        return ast.copy_location(ast.Call(run, [chain, self.visit(calls[0].args[0])], []), calls[0])

    def generic_visit(self, node: ast.AST) -> ast.AST:
        for field in ("body", "orelse"):
            statements = getattr(node, field, None)
            if isinstance(statements, list):
                kept: list[ast.stmt] = []
                for statement in statements:
                    if not (kept and self._pull_up(kept[-1], statement)):
                        kept.append(statement)
                setattr(node, field, kept)
        return super().generic_visit(node)

    def _callee(self, call: Any) -> tuple[str | None, Any]:
        """The role of what it calls, and its place in a `Site`."""
        if not _is_simple_call(call):
            return None, None
        first, *rest = _dotted(call.func)
        if first == self._self:
            return (self._roles.get(rest[0]), rest[0]) if len(rest) == 1 else (None, None)
        found = self._globals.get(first)
        for name in rest:
            found = vars(found).get(name) if isinstance(found, ModuleType) else None
        return None if recognise(found) is None else ACTIVATION, found

    def _chain_ending_in(self, node: Any, *last: str) -> list[ast.Call]:
        """The nested calls, from a norm through identities to this one, if its role is one of `last`."""
        role, _ = self._callee(node)
        if role not in last:
            return []
        if role == NORM:
            return [node]
        before = self._chain_ending_in(node.args[0], NORM, IDENTITY)
        return before and [*before, node]

    def _pull_up(self, first: ast.stmt, second: ast.stmt) -> bool:
        """Turn `v = norm(x); w = f(act(v))` into `v = act(norm(x)); w = f(v)`, if nothing else can read that `v`.

        Returns whether that has left `second` with nothing to do.
        """
        if not isinstance(first, ast.Assign) or not isinstance(second, (ast.Assign, ast.Return)):
            return False
        name = _only_target(first)
        if name is None or not self._chain_ending_in(first.value, NORM, IDENTITY):
            return False
        outer: Any = None
        call: Any = second.value
        while _is_simple_call(call) and _is_simple_call(call.args[0]):
            outer, call = call, call.args[0]
        if self._callee(call)[0] not in (IDENTITY, ACTIVATION) or _dotted(call.args[0]) != [name]:
            return False
        if not self._is_last_read(name, second):
            return False
        variable, call.args[0], first.value = call.args[0], first.value, call
        if outer is not None:
            outer.args[0] = variable
            return False
        second.value = variable
        return isinstance(second, ast.Assign) and _only_target(second) == name

    def _is_last_read(self, name: str, statement: ast.Assign | ast.Return) -> bool:
        code = self._code
        if name not in code.co_varnames or name in code.co_cellvars or {"locals", "vars", "eval"} & set(code.co_names):
            return False
        reads = [n for n in ast.walk(statement) if isinstance(n, ast.Name) and n.id == name and type(n.ctx) is ast.Load]
        if len(reads) > 1 or any(hasattr(node, "finalbody") for node in self._nodes):  # a `try` has other ways on
            return False
        return isinstance(statement, ast.Return) or _only_target(statement) == name or len(self._uses(name)) == 2


def _only_target(assignment: ast.Assign) -> str | None:
    [target, *others] = assignment.targets
    return target.id if isinstance(target, ast.Name) and not others else None

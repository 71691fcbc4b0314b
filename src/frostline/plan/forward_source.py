"""Follow data through the source of a `forward` that `torch.fx` cannot trace, without running it.

What the model fixes, such as its config and its lists of layers, is looked up. All else is `Data`.
Where a branch depends on data, both of its sides count.
"""

import ast
import builtins
import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, MappingView, Sized
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import repeat
from types import CodeType, MethodType
from typing import Any

from torch import Tensor, nn

_PURE = (range, len, enumerate, reversed, getattr, hasattr, isinstance, list, tuple, str, int, sum)
_LISTINGS = ("items", "values", "keys", "children", "named_children", "get_submodule")
_METADATA = ("shape", "size", "dim", "ndim", "dtype", "device", "training")
_ADDING = ("append", "extend", "insert", "update", "add")
_OPERATORS = (ast.Subscript, ast.Slice, ast.BinOp, ast.UnaryOp, ast.Compare)
_LONGEST_LOOP = 20_000

Variables = dict[str, Any]


class Data(frozenset[Any]):
    """A value that is known only by the uses, tensors and modules that went into it."""

    @classmethod
    def of(cls, *values: Any) -> "Data":
        found, waiting = set[Any](), list(values)
        for value in waiting:
            if isinstance(value, Data):
                found |= value
            elif isinstance(value, list | tuple | dict):
                waiting += value.values() if isinstance(value, dict) else value
            elif isinstance(value, nn.Module | Tensor):
                found.add(value)
        return cls(found)


Call = Callable[[Any, list[Any], Variables], Any]
"""Gives the result of calling something. What `*` and `**` may pass is under the keyword None."""


@dataclass(frozen=True, eq=False)
class _Closure:
    """A function that is defined inside the one being read."""

    definition: ast.FunctionDef
    variables: Variables


def definition_of(function: Any) -> ast.FunctionDef | None:
    """Return the function's parsed source, if that can be found."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return None if code is None else _parsed(code)


def follow(method: MethodType, args: list[Any], keywords: dict[Any, Any], call: Call) -> Any:
    """Return what a method with a `definition_of` returns, and pass each call in it to `call`."""
    function = inspect.unwrap(method.__func__)
    left, named, variables = [method.__self__, *args], dict(keywords), Variables()
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            variables[name], left = Data.of(left, named.get(None)), []
        elif parameter.kind is parameter.VAR_KEYWORD:
            variables[name] = Data.of(named)
        elif left or name in named:
            variables[name] = left.pop(0) if left else named.pop(name)
        else:
            is_default = None not in named and parameter.default is not parameter.empty
            variables[name] = parameter.default if is_default else Data.of(named.get(None))
    reader = _Reader(function, method.__self__, call)
    reader.run(definition_of(function).body, variables)  # type: ignore[union-attr]
    return _either(reader.returned or [None])


@lru_cache(maxsize=256)
def _parsed(code: CodeType) -> ast.FunctionDef | None:
    with suppress(OSError, SyntaxError):
        source = inspect.getsource(code)
        tree: Any = ast.parse(f"if 1:\n{source}" if source[0].isspace() else source).body[0]
        tree = tree.body[0] if isinstance(tree, ast.If) else tree
        return tree if isinstance(tree, ast.FunctionDef) else None
    return None


def _is_known(value: Any) -> bool:
    return not isinstance(value, Data | Tensor)


def _either(values: list[Any]) -> Any:
    first = values[0]
    if all(value is first for value in values):
        return first
    if all(type(value) is type(first) is tuple and len(value) == len(first) for value in values):
        return tuple(_either(list(column)) for column in zip(*values, strict=True))
    return Data.of(values)


def _merged(branches: Iterable[Variables | None]) -> Variables | None:
    live = [branch for branch in branches if branch is not None]
    names = {name for branch in live for name in branch}
    return {n: _either([b[n] for b in live if n in b]) for n in names} if live else None


def _is_listed(value: Any) -> bool:
    is_list = isinstance(value, list | tuple | dict | range | nn.Module)
    return is_list and isinstance(value, Sized) and len(value) <= _LONGEST_LOOP


def _members(value: Any) -> list[Any]:
    """Return what a loop goes through. One over data is read once."""
    with suppress(TypeError):
        if _is_listed(value):
            return list(value)
    return [Data.of(value)]


def _without_counters(loop: ast.stmt, variables: Variables) -> Variables:
    """Forget the numbers that a loop changes, so that one pass stands for all of them."""
    names = (node for node in ast.walk(loop) if isinstance(node, ast.Name))
    written = (name.id for name in names if isinstance(name.ctx, ast.Store))
    return variables | {name: Data() for name in written if isinstance(variables.get(name), int)}


class _Reader:
    def __init__(self, function: Any, owner: Any, call: Call) -> None:
        self._call, self._owner = call, owner
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        self._outer = vars(builtins) | function.__globals__ | {n: c.cell_contents for n, c in cells}
        self._jumps: dict[type, list[Variables]] = {}
        self.returned: list[Any] = []

    def run(self, statements: list[ast.stmt], variables: Variables | None) -> Variables | None:
        """Return the variables after the statements, or None if their end is never reached."""
        for statement in statements:
            if variables is not None:
                variables = self._statement(statement, variables)
        return variables

    def _statement(self, node: ast.stmt, variables: Variables) -> Variables | None:
        match node:
            case ast.Assign(targets, value):
                result = self._value(value, variables)
                for target in targets:
                    self._assign(target, result, variables)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(target, self._value(value, variables), variables)
            case ast.AugAssign(ast.Name(name) as target, op, value):
                variables[name] = self._value(ast.BinOp(target, op, value), variables)
            case ast.AugAssign(target, _, value):
                self._assign(target, self._value(value, variables), variables)
            case ast.Expr(value):
                self._value(value, variables)
            case ast.If(test, body, orelse):
                sides = self._sides(test, body, orelse, variables)
                return _merged([self.run(side, dict(variables)) for side in sides])
            case ast.For() | ast.While():
                return self._loop(node, variables)
            case ast.With(_, body):
                return self.run(body, variables)
            case ast.Try(body, _, orelse, finalbody):
                return self.run([*body, *orelse, *finalbody], variables)
            case ast.Match(_, cases):
                return _merged([variables, *(self.run(c.body, dict(variables)) for c in cases)])
            case ast.FunctionDef(name):
                variables[name] = _Closure(node, variables)
            case ast.Return(value):
                self.returned.append(value and self._value(value, variables))
            case ast.Break() | ast.Continue():
                self._jumps[type(node)].append(variables)
        is_last = isinstance(node, ast.Return | ast.Raise | ast.Break | ast.Continue)
        return None if is_last else variables

    def _sides(self, test: ast.expr, yes: Any, no: Any, variables: Variables) -> list[Any]:
        value = self._value(test, variables)
        return [yes if value else no] if _is_known(value) else [yes, no]

    def _loop(self, node: ast.For | ast.While, variables: Variables) -> Variables | None:
        over = self._value(node.iter, variables) if isinstance(node, ast.For) else Data()
        outer, breaks = self._jumps, list[Variables]()
        now = _merged([variables if _is_listed(over) else _without_counters(node, variables)])
        for member in _members(over):
            if now is not None:
                self._jumps = {ast.Break: breaks, ast.Continue: []}
                if isinstance(node, ast.For):
                    self._assign(node.target, member, now)
                now = _merged([self.run(node.body, now), *self._jumps[ast.Continue]])
        self._jumps = outer
        return _merged([now, *breaks])

    def _assign(self, target: ast.expr, value: Any, variables: Variables) -> None:
        match target:
            case ast.Name(name):
                variables[name] = value
            case ast.Starred(inner):
                self._assign(inner, Data.of(value), variables)
            case ast.Tuple(parts) | ast.List(parts):
                fits = isinstance(value, list | tuple) and len(value) == len(parts)
                for part, one in zip(parts, value if fits else repeat(Data.of(value))):  # noqa: B905
                    self._assign(part, one, variables)
            case ast.Subscript(holder) | ast.Attribute(holder):
                if not isinstance(old := self._value(holder, variables), nn.Module):
                    self._assign(holder, Data.of(old, value), variables)

    def _value(self, node: ast.expr, variables: Variables) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return variables[name] if name in variables else self._outer.get(name, Data())
            case ast.Attribute(holder, name):
                return _attribute(self._value(holder, variables), name)
            case ast.Call():
                return self._called(node, variables)
            case ast.IfExp(test, body, orelse):
                sides = self._sides(test, body, orelse, variables)
                return _either([self._value(side, variables) for side in sides])
            case ast.NamedExpr(ast.Name(name), value):
                variables[name] = self._value(value, variables)
                return variables[name]
            case ast.BoolOp(op, operands):
                values = [self._value(operand, variables) for operand in operands]
                ends = (v for v in values if _is_known(v) and bool(v) == isinstance(op, ast.Or))
                return next(ends, values[-1] if all(map(_is_known, values)) else Data.of(values))
            case ast.ListComp(element, loops) | ast.GeneratorExp(element, loops):
                return [self._value(element, inner) for inner in self._passes(loops, variables)]
            case ast.DictComp(_, element, loops):
                return Data.of([self._value(element, v) for v in self._passes(loops, variables)])
        parts = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
        return _combined(node, parts, [self._value(part, variables) for part in parts])

    def _passes(self, loops: list[ast.comprehension], variables: Variables) -> Iterator[Variables]:
        for member in _members(self._value(loops[0].iter, variables)):
            self._assign(loops[0].target, member, inner := dict(variables))
            yield from self._passes(loops[1:], inner) if loops[1:] else [inner]

    def _called(self, node: ast.Call, variables: Variables) -> Any:
        function, args = self._value(node.func, variables), []
        keywords: dict[Any, Any] = {}
        parts: list[Any] = [*node.args, *node.keywords]
        for part in parts:
            value = self._value(part.value if isinstance(part, ast.keyword) else part, variables)
            if isinstance(part, ast.keyword) and part.arg:
                keywords[part.arg] = value
            elif isinstance(part, ast.keyword | ast.Starred) or None in keywords:
                keywords[None] = Data.of(keywords.get(None), value)
            else:
                args.append(value)
        if function is super and "__class__" in self._outer:
            return super(*args or (self._outer["__class__"], self._owner))
        if function is zip and any(map(_is_listed, args)):
            lists = (_members(arg) if _is_listed(arg) else repeat(Data.of(arg)) for arg in args)
            return list(zip(*lists, strict=False))
        if (
            args
            and isinstance(args[0], _Closure)
            and not isinstance(function, nn.Module | MethodType)
        ):
            function, *args = args  # A function such as `checkpoint` calls it.
        if isinstance(function, _Closure):
            return self._closure(function, args, keywords, variables)
        name = node.func.attr if isinstance(node.func, ast.Attribute) else ""
        if any(function is pure for pure in _PURE) or (name in _LISTINGS and _is_known(function)):
            with suppress(Exception):
                if all(map(_is_known, args)):
                    result = function(*args, **keywords)
                    is_lazy = isinstance(result, Iterator | MappingView)
                    return list(result) if is_lazy else result
            return Data() if function in (len, range, isinstance, hasattr) else Data.of(args)
        result = self._call(function, args, keywords)
        if isinstance(node.func, ast.Attribute) and (name in _ADDING or name.endswith("_")):
            self._assign(ast.Attribute(node.func.value, name), result, variables)
        return result

    def _closure(self, called: _Closure, args: list[Any], named: Any, variables: Variables) -> Any:
        parameters, outer, self.returned = called.definition.args, self.returned, []
        names = (node.arg for node in ast.walk(parameters) if isinstance(node, ast.arg))
        given: Variables = dict.fromkeys(names, Data.of(args, named))
        given |= zip((node.arg for node in parameters.args), args, strict=False)
        self.run(called.definition.body, variables | called.variables | given)
        returned, self.returned = self.returned, outer
        return _either(returned or [None])


def _attribute(holder: Any, name: str) -> Any:
    if name in _METADATA:
        return Data()
    if isinstance(holder, nn.Module) and name in ("forward", "__call__"):
        return holder
    with suppress(Exception):
        if _is_known(holder):
            return getattr(holder, name)
    return Data() if isinstance(holder, nn.Module) else Data.of(holder)


def _combined(node: ast.expr, parts: list[ast.expr], values: list[Any]) -> Any:
    """Return the value of an operator or a literal, given those of its parts."""
    if isinstance(node, ast.Tuple | ast.List) and ast.Starred not in map(type, parts):
        return tuple(values) if isinstance(node, ast.Tuple) else values
    is_computed = isinstance(node, (*_OPERATORS, ast.JoinedStr, ast.FormattedValue))
    if is_computed and all(map(_is_known, values)):
        names = {id(part): ast.Name(f"_{n}", ast.Load()) for n, part in enumerate(parts)}
        flat = copy.copy(node)
        for field, old in ast.iter_fields(node):
            new = [names.get(id(one), one) for one in (old if isinstance(old, list) else [old])]
            setattr(flat, field, new if isinstance(old, list) else new[0])
        with suppress(Exception):
            code = compile(ast.fix_missing_locations(ast.Expression(flat)), "<forward>", "eval")
            return eval(code, {f"_{n}": value for n, value in enumerate(values)})
    return Data.of(values)

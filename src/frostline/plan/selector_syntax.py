"""Parse selectors written as text, such as `~(layer4 | fc) & role(weight)` or `upto(layer3)`."""

import re
from collections.abc import Callable
from typing import Any

from frostline.errors import PlanError
from frostline.plan.selectors import Selector, last, role, select, upto

_TOKEN = re.compile(r"""(?:role|upto|last|select)\(|[|&~()]|"[^"]*"|'[^']*'|[^|&~()]+""")
_FUNCTIONS: dict[str, Callable[[Any], Selector]] = {
    "role(": role,
    "upto(": upto,
    "last(": lambda text: last(int(text) if re.fullmatch(r"-?[0-9]{1,9}", text) else text),
    "select(": select,
}
_MOST_TOKENS = 500


def parse_flag(text: str) -> Selector:
    """Return a flag's selector. Text without an operator or a function is a name as it stands,
    since a Caffe layer's may have brackets or quotes."""
    is_notation = re.search(r"""^[("']|[|&~]|\b(role|upto|last|select)\(""", text)
    return parse(text) if is_notation else select(text)


def parse(text: str) -> Selector:
    """Return the selector. Operators bind as in Python; a name needs quotes only if it has one."""
    found = (
        _TOKEN.findall(part) for part in re.split(r"\s+(?=(?:role|upto|last|select)\(|[\"'])", text)
    )
    tokens = [token.strip() for part in found for token in part if token.strip()][::-1]

    def syntax_error() -> PlanError:
        return PlanError(
            f'"{text[:200]}" is not a selector. Write names or globs, role(bias), upto(name) or '
            "last(2), joined by | and &, with ~ for all else."
        )

    def accept(token: str) -> bool:
        return bool(tokens and tokens[-1] == token and tokens.pop())

    def name() -> str:
        if not tokens or tokens[-1] in (*"|&~()", *_FUNCTIONS):
            raise syntax_error()
        return tokens.pop().strip("\"'")

    def operand() -> Selector:
        if accept("~"):
            return ~operand()
        if accept("("):
            inner = union()
        elif tokens and tokens[-1] in _FUNCTIONS:
            inner = _FUNCTIONS[tokens.pop()](name())
        else:
            return select(name())
        if not accept(")"):
            raise syntax_error()
        return inner

    def intersection() -> Selector:
        chosen = operand()
        while accept("&"):
            chosen &= operand()
        return chosen

    def union() -> Selector:
        chosen = intersection()
        while accept("|"):
            chosen |= intersection()
        return chosen

    if len(tokens) > _MOST_TOKENS:
        raise syntax_error()
    chosen = union()
    if tokens:
        raise syntax_error()
    return chosen

"""Selectors written as text: `~(layer4 | fc) & role(weight)`, `upto(layer3)`."""

import re

from frostline.errors import PlanError
from frostline.plan.selectors import Selector, role, select, upto

_TOKEN = re.compile(r"""(?:role|upto|select)\(|[|&~()]|"[^"]*"|'[^']*'|[^|&~()]+""")
_FUNCTIONS = {"role(": role, "upto(": upto, "select(": select}
_MOST_TOKENS = 500


def parse(text: str) -> Selector:
    """The operators bind as in Python. A name needs quotes only if it holds one of them."""
    found = (
        _TOKEN.findall(part) for part in re.split(r"\s+(?=(?:role|upto|select)\(|[\"'])", text)
    )
    tokens = [token.strip() for part in found for token in part if token.strip()][::-1]

    def refuse() -> PlanError:
        return PlanError(
            f'"{text[:200]}" is not a selector. Write names or globs, role(bias) or upto(name), '
            "joined by | and &, with ~ for all else."
        )

    def takes(token: str) -> bool:
        return bool(tokens and tokens[-1] == token and tokens.pop())

    def name() -> str:
        if not tokens or tokens[-1] in (*"|&~()", *_FUNCTIONS):
            raise refuse()
        return tokens.pop().strip("\"'")

    def one() -> Selector:
        if takes("~"):
            return ~one()
        if takes("("):
            inner = either()
        elif tokens and tokens[-1] in _FUNCTIONS:
            inner = _FUNCTIONS[tokens.pop()](name())
        else:
            return select(name())
        if not takes(")"):
            raise refuse()
        return inner

    def both() -> Selector:
        chosen = one()
        while takes("&"):
            chosen &= one()
        return chosen

    def either() -> Selector:
        chosen = both()
        while takes("|"):
            chosen |= both()
        return chosen

    if len(tokens) > _MOST_TOKENS:
        raise refuse()
    chosen = either()
    if tokens:
        raise refuse()
    return chosen

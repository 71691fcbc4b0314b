"""Look for a block's branches before it has been called, so that errors come before any work."""

import inspect
from collections.abc import Iterator, Sequence

from torch import nn

from frostline.nn.blocks import Program
from frostline.nn.capture import UNKNOWN
from frostline.plan.inventory import lineage

_MOST_TRIALS = 64


def first_program(block: nn.Module) -> Program:
    """One with branches, if there is any. Raises what stopped the plainest trace."""
    program = _by_trial(block, ())
    if not program.branches and (opened := _joins(block)):
        return _by_trial(block, opened)
    return program


def is_container(module: nn.Module) -> bool:
    return type(module).forward in (nn.Sequential.forward, nn.Module.forward)


def _required(module: nn.Module) -> list[inspect.Parameter]:
    _, *given = inspect.signature(type(module).forward).parameters.values()
    return [
        p for p in given if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]


def _joins(block: nn.Module) -> list[str]:
    """BERT's sums are in submodules that take the branch and the shortcut. These are such
    submodules, with those that lead to them."""
    modules = {name: module for name, module in block.named_modules() if name.count(".") < 2}
    found = {
        outer
        for name, module in modules.items()
        if module._modules and len(_required(module)) == 2
        if not any(is_container(modules[outer]) for outer in lineage(name))
        for outer in lineage(name)
    }
    return sorted(found)


def _by_trial(block: nn.Module, opened: Sequence[str]) -> Program:
    """With tensors for the required arguments, on some path through the block's checks on them.
    Each real call takes its own path."""
    kwargs = {p.name: UNKNOWN for p in _required(block) if p.kind is p.KEYWORD_ONLY}
    args = [UNKNOWN] * max(1, len(_required(block)) - len(kwargs))
    guesses: list[bool] = []
    outcomes: list[Program | Exception] = []
    while len(outcomes) < _MOST_TRIALS:
        try:
            outcomes.append(program := Program(block, opened, args, kwargs, _going_on(guesses)))
            if program.branches:
                return program
        except Exception as cause:
            outcomes.append(cause)
        if not any(guesses):
            break
        while not guesses.pop():
            pass
        guesses.append(False)
    if isinstance(outcomes[0], Exception):
        raise outcomes[0]
    return outcomes[0]


def _going_on(guesses: list[bool]) -> Iterator[bool]:
    """The guesses so far, and then True, which is added to them. It ends, as a loop might not."""
    yield from list(guesses)
    while len(guesses) < _MOST_TRIALS:
        guesses.append(True)
        yield True

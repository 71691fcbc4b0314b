"""Divide a model into stages at its blocks, for the rules that are given none."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from frostline.plan.depths import STEM, depths
from frostline.plan.model_index import NameIndex, enclosing, parent_of
from frostline.plan.phases import Phase
from frostline.plan.rules import Rule, Rules, flatten
from frostline.plan.selectors import Selector, any_of


class Stages(NamedTuple):
    """Holds all of a model but its head, which is `last(0)`."""

    stem: Selector | None
    """What follows no block, such as embeddings and a weight tied to them, if it has parameters."""
    blocks: list[Selector]
    """Each block, in the order of the data, with what lies between it and the next."""

    @property
    def from_input(self) -> list[Selector]:
        return [self.stem, *self.blocks] if self.stem else self.blocks


def stages_of(name_index: NameIndex, caller: str) -> Stages:
    """Return the stages, each of which has parameters. The `caller` is named in errors."""
    blocks, depth = depths(name_index, caller)
    assert name_index.model is not None
    owning = {depth[n] for n, _ in name_index.model.named_parameters(remove_duplicate=False)}
    mixed = enclosing(parent_of(n) for n in depth if depth[n] != depth.get(parent_of(n)))
    found: dict[int, list[str]] = {number: [] for number in range(STEM, len(blocks) + 1)}
    for name in name_index.names:
        if name not in mixed and parent_of(name) in mixed:
            found[depth[name]].append(name)
    merged: list[list[str]] = [[] if STEM in owning else found.pop(STEM)]
    later = owning - {min(owning)}
    for number, names in list(found.items())[:-1]:
        if number in later:
            merged.append([])
        merged[-1] += names
    chosen = [any_of(names) for names in merged if names]
    return Stages(chosen[0], chosen[1:]) if STEM in owning else Stages(None, chosen)


class OverStages(Rule):
    """Stands for the rules that a preset makes of the model's own stages."""

    def __init__(self, preset: Callable[..., Rules], kind: type[Rule], **settings: object) -> None:
        self.name, self.kind, self._make = preset.__name__, kind, partial(preset, **settings)

    def rules_for(self, name_index: NameIndex) -> tuple[Rule, ...]:
        return flatten(self._make(*stages_of(name_index, repr(self)).from_input))

    def __repr__(self) -> str:
        settings = (f"{key}={value!r}" for key, value in self._make.keywords.items())
        return f"{self.name}({', '.join(settings)})"


def with_stages(rules: Rules, name_index: NameIndex) -> tuple[Rule, ...]:
    """Return the rules in one flat list, with plain ones in place of each `OverStages`."""

    def plain(rule: Rule) -> Iterable[Rule]:
        if isinstance(rule, Phase) and any(isinstance(own, OverStages) for own in rule.rules):
            return [Phase(rule.name, rule.train, with_stages(rule.rules, name_index))]
        return rule.rules_for(name_index) if isinstance(rule, OverStages) else [rule]

    return flatten(map(plain, flatten(rules)))

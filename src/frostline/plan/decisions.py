"""Hold the stages of an adaptive rule and its decisions, for the `Planner` to make plans from.

A draw follows from the seed and the step. What has settled follows from the weights, so the engine
measures that and puts it on record. Checkpoints and ledgers store a decision as it is here.
"""

from collections.abc import Collection, Container, Iterable, Mapping
from typing import Any, NamedTuple

from frostline.errors import FormatError, PlanError, some
from frostline.plan.adaptive_rules import AdaptiveRule, FreezeSettled, SampleBlocks, draw
from frostline.plan.blocks import blocks
from frostline.plan.depths import depths
from frostline.plan.model_index import ModelIndex, lineage
from frostline.plan.rules import Rule
from frostline.plan.selectors import Selector

FORMAT = 1

Decision = dict[str, Any]
"""It has a `format`, its `step`, the `stages` that were frozen or drawn, and the `reason`."""
Held = tuple[tuple[int, str], ...]
"""These are the numbers of the stages that decisions keep frozen, each with the reason."""


class Stage(NamedTuple):
    label: str
    names: frozenset[str]
    """These modules and tensors freeze together."""
    parameters: tuple[str, ...]
    """The stage is judged by these."""


class Decisions:
    def __init__(self, rule: AdaptiveRule, model_index: ModelIndex, fixed: Container[str]) -> None:
        """`fixed` has the names that the other rules and the flags keep frozen throughout."""
        self.rule, self.seed = rule, 0
        self.settled: list[Decision] = []
        if isinstance(rule, SampleBlocks):
            self.stages = _blocks_to_draw(rule, model_index, fixed)
        else:
            self.stages = _stages_to_settle(rule, model_index, fixed)
        self._last: tuple[object, Held] = None, ()

    def held(self, step: int, with_draw: bool) -> Held:
        if isinstance(rule := self.rule, FreezeSettled):
            key: object = self.in_force(step)
        elif with_draw:
            key = self.seed, step // rule.every
        else:
            return ()
        if self._last[0] != key:
            self._last = key, self._held_by(self.in_force(step))
        return self._last[1]

    def made_at(self, step: int) -> Decision | None:
        if isinstance(self.rule, SampleBlocks) and step % self.rule.every:
            return None
        return next((made for made in self.in_force(step) if made["step"] == step), None)

    def in_force(self, step: int) -> list[Decision]:
        """Return the decisions that this step's plan rests on."""
        if isinstance(rule := self.rule, FreezeSettled):
            return [decision for decision in self.settled if decision["step"] <= step]
        number, labels = step // rule.every, [stage.label for stage in self.stages]
        drawn, since = draw(labels, rule.count, self.seed, number), number * rule.every
        reason = (
            f"draw {number + 1} of seed {self.seed}, "
            f"for updates {since + 1} to {since + rule.every}"
        )
        return [{"format": FORMAT, "step": since, "stages": drawn, "reason": reason}]

    def hardest_cases(self) -> Iterable[Held]:
        """Yield enough of what may come to be held to show any conflict over what is shared."""
        numbers = range(len(self.stages))
        for chosen in numbers:
            is_drawn = isinstance(self.rule, SampleBlocks)
            held = (n for n in numbers if (n != chosen if is_drawn else n <= chosen))
            yield tuple((number, repr(self.rule)) for number in held)

    def describe(self, stored: Collection[str]) -> dict[str, Any]:
        """Return what a run's record needs for `verify` to check the decisions without a model."""
        settings = {key: value for key, value in vars(self.rule).items() if key != "stages"}
        stages = [
            {"name": stage.label, "tensors": [key for key in stored if key in stage.names]}
            for stage in self.stages
        ]
        return {"format": FORMAT, "rule": type(self.rule).__name__, **settings, "stages": stages}

    def summary(self) -> str:
        verb = "draws from" if isinstance(self.rule, SampleBlocks) else "may freeze, in turn,"
        return f"{self.rule!r} {verb} {some(stage.label for stage in self.stages)}."

    def _held_by(self, made: list[Decision]) -> Held:
        if isinstance(rule := self.rule, FreezeSettled):
            reasons = [f"{rule!r}, after update {d['step']}" for d in made for _ in d["stages"]]
            return tuple(enumerate(reasons[: len(self.stages)]))
        idle = (n for n, stage in enumerate(self.stages) if stage.label not in made[0]["stages"])
        return tuple((number, f"{rule!r}, until it is drawn") for number in idle)


def adaptive_rule(rules: Iterable[Rule]) -> AdaptiveRule | None:
    found = [rule for rule in rules if isinstance(rule, AdaptiveRule)]
    if len(found) > 1:
        raise PlanError(
            f"{found[0]!r} and {found[1]!r} would both decide which blocks train. Keep one of them."
        )
    return found[0] if found else None


def sentence(decision: Mapping[str, Any]) -> str:
    """Return a decision in words, with its reason."""
    stages, reason = some(decision["stages"], 8), decision["reason"]
    if "growth" in decision:
        return f"After update {decision['step']}, froze {stages}: {reason}."
    return f"Of the blocks, only {stages} train{'s' * (len(decision['stages']) == 1)}: {reason}."


def require_known_format(stored: Any, where: object) -> None:
    if isinstance(stored, dict) and (found := stored.get("format", FORMAT)) != FORMAT:
        raise FormatError(
            f"{where}: its decisions are in format {found}, which is newer than this frostline, "
            f"which reads up to format {FORMAT}. Upgrade frostline."
        )


def _stages_to_settle(rule: FreezeSettled, index: ModelIndex, fixed: Container[str]) -> list[Stage]:
    if rule.stages:
        chosen = [(_label(s), s.resolve(index.name_index)) for s in rule.stages]
        stages = [Stage(label, names, _judged(index, fixed, names)) for label, names in chosen]
    else:
        found, depth = depths(index.name_index, repr(rule))
        stages = []
        for number, block in enumerate(found[:-1]):
            names = frozenset(name for name, own in depth.items() if max(own, 0) == number)
            inside = {name for name in names if block in lineage(name)}
            stages.append(Stage(block, names, _judged(index, fixed, inside, names)))
    if all(name in fixed for stage in stages for name in stage.parameters):
        why = "none of its stages has" if rule.stages else "no block before the last has"
        raise PlanError(
            f"{rule!r} has nothing to freeze: {why} a parameter that trains. Name stages that "
            "train, or remove the rule."
        )
    return stages


def _label(selector: Selector) -> str:
    return repr(selector).replace('"', "")


def _judged(index: ModelIndex, fixed: Container[str], *choices: Container[str]) -> tuple[str, ...]:
    """Return the parameters that train in the first choice that has any, or else all that could."""
    able = [n for n, ref in index.refs.items() if ref.is_parameter and n not in index.untrainable]
    live = (tuple(n for n in able if n in names and n not in fixed) for names in choices)
    return next(filter(None, live), None) or tuple(n for n in able if n in choices[0])


def _blocks_to_draw(rule: SampleBlocks, index: ModelIndex, fixed: Container[str]) -> list[Stage]:
    """Return the blocks that have something to train. What is tied across them is in none."""
    stages = []
    for block in blocks(index.model):
        names = frozenset(name for name in index.name_index.names if block in lineage(name))
        names = names.difference(*(tie for tie in index.ties if not names.issuperset(tie)))
        if live := tuple(n for n in _judged(index, fixed, names) if n not in fixed):
            stages.append(Stage(block, names, live))
    if rule.count > len(stages):
        labels = [stage.label for stage in stages]
        raise PlanError(
            f"{rule!r} asks for more blocks than the {len(stages)} that can train in this model"
            + (f" ({some(labels)}). Give a lower count." if stages else ". Remove the rule.")
        )
    return stages

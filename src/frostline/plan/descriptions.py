"""Describe rules and plans in text that is the same in every process, so it can be compared."""

import re
from contextlib import suppress

from frostline.plan.phases import Phase
from frostline.plan.planner import Plan, Planner
from frostline.plan.rules import Freeze, Rule, is_active

_FUNCTION = re.compile(r"<(?:function|bound method) \S+(?: of <[^>]*>)?(?: at 0x\w+)?>")
_ADDRESS = re.compile(r" at 0x\w+")


def describe_rule(rule: object) -> str:
    """Return the rule's repr without its file of origin, or names and addresses of functions."""
    text = repr(rule).removesuffix(f" from {rule.origin}" if isinstance(rule, Freeze) else "")
    return _ADDRESS.sub("", _FUNCTION.sub("<function>", text))


def describe_rules(planner: Planner) -> list[str]:
    def describe(rule: Rule) -> str:
        inner = rule.rules if isinstance(rule, Phase) else ()
        rows = {
            name: chosen.text
            for part in (rule, *inner)
            if isinstance(part, Freeze)
            for name, chosen in planner.rows.get(part, {}).items()
        }
        return describe_rule(rule) + (f" with rows {rows}" if rows else "")

    return [describe(rule) for rule in planner.rules]


def describe_plan(planner: Planner, plan: Plan, step: int | None = None) -> dict[str, str]:
    """Say what happens to each tensor and, if a `step` is given, at which learning rate."""
    optimizers = {id(given.optimizer): given.optimizer for given in plan.assignments.values()}
    kinds = {key: describe_rule(optimizer) for key, optimizer in optimizers.items()}
    found = {}
    for name, ref in planner.model_index.refs.items():
        given = plan.assignments.get(name)
        if name in plan.frozen:
            found[name] = "is frozen"
        elif given is None:
            found[name] = "has no optimizer" if ref.is_parameter else "may move"
        else:
            rate = "" if step is None else f" at rate {given.optimizer.rate(step)!r}"
            factor = "" if given.factor == 1 else f" times {given.factor!r}"
            decay = f", with decay {given.decay!r}" if given.decay else ""
            rows = f", but for rows {plan.parts[name].rows.text}" if name in plan.parts else ""
            found[name] = f"trains by {kinds[id(given.optimizer)]}{rate}{factor}{decay}{rows}"
    others = [describe_rule(rule) for rule in planner.rules if not isinstance(rule, Freeze | Phase)]
    return found | {"the phase": f"is {plan.phase}", "the list of rules": f"is {others}"}


def rates(plan: Plan, step: int) -> list[float]:
    """Return the learning rates of the optimizers that have something to train."""
    live = (given.optimizer for n, given in plan.assignments.items() if n not in plan.frozen)
    return [optimizer.rate(step) for optimizer in {id(o): o for o in live}.values()]


def rates_so_far(planner: Planner, step: int) -> dict[str, list[float | None]]:
    """Sample each schedule at a few steps, since a function's repr says nothing about its values.
    Each schedule is listed under the name of its first parameter."""
    found: dict[int, tuple[str, list[float | None]]] = {}
    steps = [0, step // 2, max(0, step - 1), step]
    for scope in planner.assignments:
        for name, given in scope.items():
            if callable(given.optimizer.lr) and id(given.optimizer) not in found:
                values: list[float | None] = [None] * len(steps)
                for number, at in enumerate(steps):
                    with suppress(Exception):  # A schedule may raise for a step that never came.
                        values[number] = given.optimizer.rate(at)
                found[id(given.optimizer)] = name, values
    return dict(found.values())


def answers_so_far(planner: Planner, step: int) -> list[tuple[str, list[bool]]]:
    """Return what each `when` function gives for a few steps that have passed."""
    found = []
    for rule in planner.rules:
        if isinstance(rule, Freeze) and callable(rule.when) and step:
            with suppress(Exception):
                found.append(
                    (describe_rule(rule), [is_active(rule, at) for at in (step // 2, step - 1)])
                )
    return found

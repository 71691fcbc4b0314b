"""Say what `FrozenPrecision` has done, and where it would pay."""

from collections.abc import Mapping
from typing import Any

from frostline.errors import some
from frostline.fast.precision.fitting import is_wide
from frostline.fast.precision.hardware import why_no_gain
from frostline.plan.model_index import parent_of
from frostline.plan.planner import Plan, Planner

_LEAST_WEIGHTS, _LEAST_SHARE = 2**20, 0.2


def describe(facts: Mapping[str, Any], missed: int = 0) -> str:
    """Describe the decisions. The last pass did not reach `missed` of the converted layers."""
    parts = [
        f"{precision} is not used, since {why}; those layers compute as before"
        for precision, why in facts["refused"].items()
    ]
    parts += [
        f"{precision} in {len(names)} frozen layer{'s' * (len(names) > 1)}"
        for precision, names in facts["layers"].items()
    ]
    text = f"Frozen precision: {'; '.join(parts) or 'no frozen layer is converted'}."
    if facts["layers"] and (error := facts["error"]):
        text += f" On the first batch, that changed the {error['of']} by {error['share']:.2%}."
    elif facts["layers"]:
        text += " The model's own error was not measured, as it gave no floating-point output."
    if kept := facts["kept"]:
        groups = (f"{some(map(parent_of, names), 2)} ({why})" for why, names in kept.items())
        text += f" Left in floating point: {'; '.join(groups)}."
    if missed:
        text += (
            f" {missed} of the converted layers were not needed, or ran as written inside an "
            "activation checkpoint."
        )
    return text


def suggestion(planner: Planner, plan: Plan, spelling: str) -> str:
    """Return a line that suggests int8 in this spelling, if that would pay here, or else ""."""
    model_index, total, frozen = planner.model_index, 0, 0
    for name, weight in model_index.parameters.items():
        kind = type(model_index.refs[name].module)
        is_layer = any(base.__name__ in ("Linear", "Conv2d", "Conv1D") for base in kind.__mro__)
        if is_layer and weight.ndim > 1:
            total += weight.numel()
            can_convert = name not in model_index.untrainable and (
                weight.ndim == 2 or weight.is_cpu
            )
            if name in plan.frozen and can_convert and is_wide(weight):
                frozen, device = frozen + weight.numel(), weight.device
    if planner.precisions or frozen < max(_LEAST_WEIGHTS, _LEAST_SHARE * total):
        return ""
    if device.type != "cpu" or why_no_gain("int8", device):
        return ""
    return f"The frozen layers would run faster in int8 here, a little less exactly: {spelling}."

"""Ready-made ways to freeze and thaw. Each returns a list of rules.

Without `stages`, a preset takes the model's own: what precedes its blocks, and then each block.
"""

from frostline.plan import arguments
from frostline.plan.rules import Freeze, Rule
from frostline.plan.selectors import Selector, any_of, role
from frostline.plan.stages import OverStages
from frostline.plan.update_rules import Multiply


def thaw_top_down(*stages: Selector | str, every: int) -> list[Rule]:
    """Start with all `stages` frozen, and thaw one every `every` updates, the last one first. Give
    the stages in order from the input."""
    arguments.count("thaw_top_down", "every", every, least=1)
    if not stages:
        return [OverStages(thaw_top_down, Freeze, every=every)]
    return [Freeze(stage, until=(len(stages) - n) * every) for n, stage in enumerate(stages)]


def freeze_bottom_up(*stages: Selector | str, every: int) -> list[Rule]:
    """Freeze one more of the `stages` every `every` updates. Give them in order from the input."""
    arguments.count("freeze_bottom_up", "every", every, least=1)
    if not stages:
        return [OverStages(freeze_bottom_up, Freeze, every=every)]
    return [Freeze(stage, since=n * every) for n, stage in enumerate(stages, 1)]


def layerwise_decay(*stages: Selector | str, factor: float) -> list[Rule]:
    """Train the last of the `stages` at `factor` times its learning rate, the one before it at
    `factor ** 2` times, and so on. Give the stages in order from the input."""
    arguments.amount("layerwise_decay", "factor", factor, may_be_zero=False)
    if not stages:
        return [OverStages(layerwise_decay, Multiply, factor=factor)]
    return [Multiply(stage, lr=factor ** (len(stages) - n)) for n, stage in enumerate(stages)]


def only_norms(*also: Selector | str) -> list[Freeze]:
    """Freeze everything but the normalisation layers, with their statistics, and `also`."""
    return _all_but(role("norm_scale"), role("norm_shift"), role("statistic"), *also)


def only_biases(*also: Selector | str) -> list[Freeze]:
    """Freeze everything but the biases, the shifts of normalisation layers, and `also`."""
    return _all_but(role("bias"), role("norm_shift"), *also)


def _all_but(*trained: Selector | str) -> list[Freeze]:
    return [Freeze(~any_of(trained))]

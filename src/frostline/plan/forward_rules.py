"""Rules that add something to the forward pass of an existing model."""

from frostline.plan import arguments
from frostline.plan.rules import Rule, call_text
from frostline.plan.schedules import Schedule
from frostline.plan.selectors import Selector, as_selector


class ForwardRule(Rule):
    def __init__(self, selector: Selector | str) -> None:
        self.selector = as_selector(selector)


class StopGradient(ForwardRule):
    """Detach the inputs of the selected modules, so that no gradient passes back through them.

    The modules themselves still train.
    """

    def __repr__(self) -> str:
        return call_text(self, self.selector)


class StochasticDepth(ForwardRule):
    """Let the residual blocks among the selected modules skip their branches, as `Residual` does.

    In training, block k of n keeps its branches with probability `1 - k / n * (1 - survival)`. The
    choice is made once for the whole batch, or with `per_sample` for each sample.
    """

    def __init__(
        self, selector: Selector | str, survival: float = 0.5, per_sample: bool = False
    ) -> None:
        super().__init__(selector)
        self.survival = arguments.fraction("StochasticDepth", "survival", survival)
        self.per_sample = per_sample

    def __repr__(self) -> str:
        return call_text(self, self.selector, survival=None, per_sample=False)


class AddDropBlock(ForwardRule):
    """Pass the output of each selected module through a `DropBlock` with these arguments."""

    def __init__(
        self,
        selector: Selector | str,
        block_size: int,
        rate: float | Schedule,
        ramp_steps: int = 0,
        *,
        shared: bool = False,
    ) -> None:
        super().__init__(selector)
        arguments.check_drop_block("AddDropBlock", block_size, rate, ramp_steps)
        self.block_size, self.rate, self.ramp_steps = block_size, rate, ramp_steps
        self.shared = shared

    def __repr__(self) -> str:
        rate = ... if callable(self.rate) else self.rate
        text = call_text(self, self.selector, self.block_size, rate, ramp_steps=0, shared=False)
        return text.replace("Ellipsis", "...")

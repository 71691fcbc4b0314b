"""Rules that add something to the forward pass of an existing model."""

from frostline.plan import arguments
from frostline.plan.rules import Rule, call_text
from frostline.plan.schedules import Schedule
from frostline.plan.selectors import Selector, as_selector


class Addition(Rule):
    def __init__(self, selector: Selector | str) -> None:
        self.selector = as_selector(selector)


class StopGradient(Addition):
    """No gradient passes back through these modules to their inputs. They still train."""

    def __repr__(self) -> str:
        return call_text(self, self.selector)


class StochasticDepth(Addition):
    """Let the residual blocks among the selected modules skip their branches, as `Residual` does.

    Block k of n keeps its branches with chance `1 - k / n * (1 - survival)`.
    """

    def __init__(
        self, selector: Selector | str, survival: float = 0.5, per_sample: bool = False
    ) -> None:
        super().__init__(selector)
        self.survival = arguments.fraction("StochasticDepth", "survival", survival)
        self.per_sample = per_sample

    def __repr__(self) -> str:
        return call_text(self, self.selector, survival=None, per_sample=False)


class AddDropBlock(Addition):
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

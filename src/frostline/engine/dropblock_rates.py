"""Tell how much each DropBlock drops now, for `explain` and a run's metrics."""

from frostline.engine.executor import Executor
from frostline.nn.dropblock import DropBlock, OneBlock


class DropBlockRates:
    """Covers a model's own DropBlock layers, Darknet's too, and those that rules add."""

    def __init__(self, executor: Executor) -> None:
        self._executor, modules = executor, executor.model_index.modules
        self._own = {n: m for n, m in modules.items() if isinstance(m, DropBlock | OneBlock)}

    def rates(self) -> dict[str, float]:
        """Return the share that each is set to drop in the next update, unless it is frozen."""
        return {
            name: x.current_rate
            for name, x in (self._own | self._executor.additions.drop_blocks).items()
            if name not in self._executor.plan.evaluating
        }

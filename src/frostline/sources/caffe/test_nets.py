"""Run a solver's test nets, which take the training net's blobs before each run."""

from collections.abc import Sequence
from pathlib import Path

from frostline.codecs.error_list import ErrorList
from frostline.engine.devices import move_model
from frostline.engine.managed import ManagedEngine
from frostline.engine.modes import is_frozen_by_engine
from frostline.errors import warn
from frostline.run.evaluation import validate
from frostline.sources.caffe.data_layers import DataLayers
from frostline.sources.caffe.labels import SourceStats
from frostline.sources.caffe.layout import Layout
from frostline.sources.caffe.modules import BatchNorm
from frostline.sources.caffe.network import Net
from frostline.sources.caffe.solver import Solver
from frostline.sources.caffe.task import CaffeTask
from frostline.sources.caffe.weights import copy_trained_blobs, load_weights


class TestNets:
    def __init__(
        self, solver: Solver, trained: Net, weights: Sequence[Path], seed: int, errors: ErrorList
    ) -> None:
        settings, self._trained = solver.settings, trained
        self._interval = settings.at_least("test_interval", 0)
        self._runs_at_start = int(settings["test_initialization"])
        self.nets: list[tuple[Net, DataLayers, int]] = []
        each = zip(solver.tests, settings["test_iter"], strict=True)
        for number, (stated, passes) in enumerate(each, 1):
            if not passes:
                continue
            with errors.catching():
                layout = Layout(*stated)
                if any(feeder.type == "Input" for feeder in layout.feeders):
                    warn(f"{settings.where('test_iter')}: a test net of Input layers is not run.")
                    continue
                net = Net(layout)
                if {layer.block["name"] for layer in layout.layers if layer.keys}.difference(
                    layer.block["name"] for layer in trained.layout.layers
                ):
                    load_weights(net, weights, must_match=False)
                copy_trained_blobs(net, trained)
                self.nets.append((net, DataLayers(layout, (seed, number), None, errors), passes))

    @property
    def losses(self) -> list[str]:
        """The scores of the first test net that are losses."""
        layouts = [net.layout for net, _, _ in self.nets[:1]]
        return [
            name
            for layout in layouts
            for value in layout.loss_weights
            for name in (value, *(blob for blob, its in layout.unread.items() if its == value))
        ]

    def check(self, errors: ErrorList, last_step: int | None) -> list[SourceStats]:
        runs = last_step and self._runs_before(last_step) + 1
        return [s for _, data, n in self.nets for s in data.check(errors, runs and runs * n)]

    def run(self, engine: ManagedEngine) -> dict[str, float]:
        """Return the scores. Each net goes on in its data from where its last run ended."""
        found, done = dict[str, float](), self._runs_before(engine.steps)
        frozen = {
            name for name, module in self._trained.named_children() if is_frozen_by_engine(module)
        }
        for number, (net, data, passes) in enumerate(self.nets):
            if engine.device:
                move_model(net, engine.device)
            copy_trained_blobs(net, self._trained)
            for name, module in net.named_children():
                if name in frozen and isinstance(module, BatchNorm):
                    module.as_in_training = False
            task = CaffeTask(net.layout)
            batches = task.batches(data, range(done * passes, (done + 1) * passes))
            prefix = f"test{number}/" if number else ""
            found |= {
                prefix + name: value for name, value in validate(task, batches, engine, net).items()
            }
        return found

    def _runs_before(self, step: int) -> int:
        return self._runs_at_start + (step - 1) // self._interval if self._interval else 0

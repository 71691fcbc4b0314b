"""A solver's test nets, which take the training net's blobs before each run."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from frostline.codecs.problems import Problems
from frostline.engine.engine import Engine
from frostline.engine.modes import is_pinned
from frostline.errors import warn
from frostline.formats.caffe.feeding import Feed, Survey
from frostline.formats.caffe.layout import Layout
from frostline.formats.caffe.modules import BatchNorm
from frostline.formats.caffe.network import Net
from frostline.formats.caffe.scoring import Scorer, scores
from frostline.formats.caffe.solver import Solver
from frostline.formats.caffe.weights import follow, load_weights


class Tests:
    def __init__(
        self, solver: Solver, trained: Net, weights: Sequence[Path], seed: int, problems: Problems
    ) -> None:
        settings, self._trained = solver.settings, trained
        self._interval = settings.at_least("test_interval", 0)
        self._runs_at_start = int(settings["test_initialization"])
        self.nets: list[tuple[Net, Feed, int]] = []
        each = zip(solver.tests, settings["test_iter"], strict=True)
        for number, (stated, passes) in enumerate(each, 1):
            with problems.noting():
                layout = Layout(*stated)
                if any(feeder.type == "Input" for feeder in layout.feeders):
                    warn(f"{settings.where('test_iter')}: a test net of Input layers is not run.")
                    continue
                net = Net(layout)
                if {layer.block["name"] for layer in layout.layers if layer.keys}.difference(
                    layer.block["name"] for layer in trained.layout.layers
                ):
                    load_weights(net, weights, must_match=False)
                follow(net, trained)
                self.nets.append((net, Feed(layout, (seed, number), None, problems), passes))

    def survey(self, problems: Problems, last_step: int | None) -> list[Survey]:
        runs = last_step and self._runs_before(last_step) + 1
        return [s for _, feed, n in self.nets for s in feed.survey(problems, runs and runs * n)]

    def run(self, engine: Engine) -> dict[str, float]:
        """Each net goes on in its data from where its last run ended."""
        found, done = dict[str, float](), self._runs_before(engine.steps)
        device = next(self._trained.parameters()).device
        frozen = {name for name, module in self._trained.named_children() if is_pinned(module)}
        for number, (net, feed, passes) in enumerate(self.nets):
            follow(net.to(device), self._trained)
            for name, module in net.named_children():
                if name in frozen and isinstance(module, BatchNorm):
                    module.as_in_training = False
            tally = partial(Scorer(net.layout, feed, net).tally, device=device)
            tallies = engine._replicas.shared_out(range(done * passes, (done + 1) * passes), tally)
            prefix = f"test{number}/" if number else ""
            found |= {prefix + name: value for name, value in scores(tallies)[0].items()}
        return found

    def _runs_before(self, step: int) -> int:
        return self._runs_at_start + (step - 1) // self._interval if self._interval else 0

"""A Caffe net or solver file as a source of models, and as an experiment."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor

from frostline.codecs.error_list import ErrorList
from frostline.codecs.files import require_file
from frostline.codecs.labels import read_names
from frostline.data.pipeline import LoadBatch
from frostline.data.requests import Item, Request
from frostline.data.transforms.images import ImagePreprocessor
from frostline.errors import FormatError, some, warn
from frostline.plan.rng import seeded
from frostline.plan.rules import Freeze, Optimize, Rule
from frostline.plan.selectors import Named
from frostline.run.config import TrainConfig
from frostline.run.job import Job
from frostline.sources.base import Model
from frostline.sources.caffe import check, export, job
from frostline.sources.caffe.data_layers import DataLayers
from frostline.sources.caffe.files import State
from frostline.sources.caffe.hdf5 import is_hdf5
from frostline.sources.caffe.layout import Layout
from frostline.sources.caffe.network import Net
from frostline.sources.caffe.opening import lay_out, read_net
from frostline.sources.caffe.python_layers import PythonLayers
from frostline.sources.caffe.record import probe, recorded_tensors
from frostline.sources.caffe.rules import review, rules
from frostline.sources.caffe.solver import NetAndState, Solver
from frostline.sources.caffe.task import CaffeTask, warn_if_unprepared
from frostline.sources.caffe.weights import copy_into, is_checkpoint, load_weights, read_tensors
from frostline.sources.experiment import Exportable, Inference, NetworkSource, Setup
from frostline.tasks.base import Summary

_NO_SOLVER = "With no solver given, the rate shown is lr_mult and the decay is decay_mult."


class CaffeSource(NetworkSource):
    def __init__(self, name: str, folder: Path, python_layers: PythonLayers | None = None) -> None:
        super().__init__(name, folder)
        self._python_layers = python_layers or {}

    def with_python_layers(self, python_layers: PythonLayers) -> "CaffeSource":
        return CaffeSource(self.name, self.folder, dict(python_layers))

    def open(
        self,
        weights: Path | None,
        inputs: Mapping[str, Sequence[int]] | None,
        phase: str,
        stages: Sequence[str],
        level: int | None,
    ) -> Net:
        path = self.path
        if str(phase).upper() not in ("TRAIN", "TEST"):
            raise FormatError(f'{path}: there is no phase {phase!r}. Give "TRAIN" or "TEST".')
        if not isinstance(inputs, Mapping | None):
            raise FormatError(
                f'{path}: inputs maps names to shapes, as in {{"data": (1, 28, 28)}}.'
            )
        (block, state, python_layers), _ = self._read(phase.upper())
        more = (stages,) if isinstance(stages, str) else tuple(stages)
        state = State(state.phase, state.level if level is None else level, state.stages + more)
        net = Net(Layout(block, state, python_layers, inputs))
        if weights is not None:
            load_weights(net, [weights])
        return net

    def reopen(self, weights: Path) -> tuple[Net | None, Mapping[str, Tensor], tuple[Tensor, ...]]:
        if (recorded := recorded_tensors(self.path.parent, weights)) is not None:
            return None, recorded, ()
        net = Net(lay_out(self._read("TRAIN")[0]))
        tensors, _ = read_tensors(net, weights)
        copy_into(net, tensors)
        return net, tensors, probe(net.layout)

    def as_classifier(self, weights: Path | None) -> Model:
        """The net takes BGR from 0 to 255."""
        net = self.open(weights, None, "TRAIN", (), None)
        shape, *others = net.input_shapes.values()
        if others or len(shape) != 3 or len(net.output_names) != 1:
            raise FormatError(
                f"{self.path}: needs one input of images and one output, as a deploy net has. "
                "Give such a net, or its solver."
            )
        size = shape[1], shape[2]
        return Model(
            module=net,
            images=ImagePreprocessor(size=size, channels=shape[0], std=(1 / 255,), bgr=True),
            head=[name for name, layer in net.named_children() if list(layer.parameters())][-1:],
            gives_probabilities=net.layout.layers[-1].type == "Softmax",
            rules=[rule for rule in rules(net, None) if not isinstance(rule, Optimize)],
            save=lambda out, _: net.save(out),
            suffix=".caffemodel",
        )

    def trains_itself(self, data: str | None) -> bool:
        return self._read("TRAIN")[1] is not None

    def job(self, config: TrainConfig) -> Job:
        return job.job(config, self._python_layers)

    def check(self, config: TrainConfig) -> Summary:
        return check.check(self.path, config.data, config.weights, self._python_layers)

    def setup(self, config: TrainConfig) -> Setup:
        train, solver = self._read("TRAIN")
        settings, net = solver.settings if solver else None, Net(lay_out(train))
        all_rules = rules(net, settings, config.freeze)
        review(net, all_rules, settings)
        return Setup(net, all_rules, probe(net.layout), footnotes=[] if solver else [_NO_SOLVER])

    def for_evaluation(self, weights: Path, data: Path | None) -> Inference:
        """The batches cover the whole of the test net's data, or of `data`."""
        layout, errors = lay_out(self._read("TEST")[0], data), ErrorList()
        (net, frozen), task = _trained(layout, weights), CaffeTask(layout)
        layers = DataLayers(layout, (0,), data, errors)
        layers.check(errors, extra_labels=task.extra_labels)
        errors.require_none()
        if data and not (
            is_checkpoint(data) or is_hdf5(data) or layout.feeders[0].type == "HDF5Data"
        ):
            warn_if_unprepared(layout.feeders[0])
        total = len(layers.readers[0])
        passes, limit = -(-total // layers.batch_size), total if layout.of_one_sample() else None
        return Inference(net, task, task.batches(layers, range(passes), limit), frozen)

    def for_prediction(self, weights: Path, files: Sequence[Path], names: Path | None) -> Inference:
        task = CaffeTask(layout := lay_out(self._read("TEST")[0]))
        net, frozen = _trained(layout, weights)
        is_mixing = any(getattr(layer, "as_in_training", False) for layer in net.children())
        batches = task.for_files(files, is_mixing)
        task.classes = read_names(names, task.image_classes or 0, True) if names else None
        return Inference(net, task, batches, frozen)

    def for_request(
        self, weights: Path, request: Request, names: Path | None
    ) -> tuple[Inference, Sequence[Item]]:
        """Each row of an HDF5 file is a sample, and is named by its index."""
        if request.typed or not all(map(is_hdf5, request.paths)):
            return super().for_request(weights, request, names)
        task = CaffeTask(layout := lay_out(self._read("TEST")[0]))
        batches, items = list[LoadBatch](), list[Item]()
        for path in request.paths:
            own, count = task.for_rows(path)
            batches += own
            items += (Item(f"{path}[{row}]") for row in range(count))
        task.classes = read_names(names, task.sample_classes or 0, True) if names else None
        net, frozen = _trained(layout, weights)
        return Inference(net, task, batches, frozen, "rows"), items

    def for_export(self, weights: Path) -> Exportable:
        return export.exportable(self.path, weights, self._python_layers)

    def _read(self, phase: str) -> tuple[NetAndState, Solver | None]:
        return read_net(self.path, phase, self._python_layers)


def _trained(layout: Layout, weights: Path) -> tuple[Net, list[Rule]]:
    """Return the net, and rules that freeze all but the layers that its file keeps in training."""
    with seeded(0):
        net = Net(layout)
    if new := load_weights(net, [require_file(weights, "weights file")]).new:
        warn(f"{weights} has nothing for layers {some(new)}, which keep their fillers' values.")
    fixed = tuple(
        n for n, m in net.named_modules() if n and not getattr(m, "as_in_training", False)
    )
    return net, [Freeze(Named(fixed))] if fixed else []

"""A Darknet .cfg as a source of models, and as an experiment with its .data file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from frostline.codecs.error_list import ErrorList
from frostline.codecs.files import require_file
from frostline.codecs.labels import read_names
from frostline.codecs.tables.formats import is_table
from frostline.codecs.weight_folders import is_run
from frostline.data.datasets.detection_exports import is_export
from frostline.data.pipeline import LoadBatch
from frostline.data.transforms.images import ImagePreprocessor
from frostline.errors import FormatError, some, warn
from frostline.plan.rng import seeded
from frostline.run.config import TrainConfig
from frostline.run.job import Job
from frostline.sources.base import Model
from frostline.sources.darknet import check, export, job
from frostline.sources.darknet.data import scored_key
from frostline.sources.darknet.data_file import DataFile
from frostline.sources.darknet.freezing import freezing
from frostline.sources.darknet.network import Network
from frostline.sources.darknet.opening import is_detector, open_network, open_trained
from frostline.sources.darknet.rules import rules
from frostline.sources.darknet.tasks import Classifier, DarknetTask, Detector, task_of
from frostline.sources.darknet.weights import read_tensors, save_weights
from frostline.sources.experiment import Exportable, Inference, NetworkSource, Setup
from frostline.tasks.base import Summary, numbered


class DarknetSource(NetworkSource):
    names_its_data, takes_valid = False, True

    def open(
        self,
        weights: Path | None,
        inputs: Mapping[str, Sequence[int]] | None,
        phase: str,
        stages: Sequence[str],
        level: int | None,
    ) -> Network:
        path = self.path
        if inputs:
            raise FormatError(
                f"{path}: a .cfg gives its own input shape in [net]. Leave inputs out."
            )
        if (phase, tuple(stages), level) != ("TEST", (), None):
            raise FormatError(f"{path}: a .cfg has no phases, stages or levels. Leave them out.")
        return open_network(path, weights)

    def reopen(self, weights: Path) -> tuple[Network, Mapping[str, Tensor], Any]:
        network = Network(self.path)
        tensors, _ = read_tensors(network, weights)
        network.load_state_dict(tensors, strict=False)
        return network, tensors, network.probe()

    def as_classifier(self, weights: Path | None) -> Model:
        """The network takes RGB from 0 to 1."""
        network = open_network(self.path, weights)
        if network.head_names:
            raise FormatError(
                f"{self.path}: is a detector, so it cannot be trained as a classifier."
            )
        return Model(
            module=network,
            images=ImagePreprocessor(size=network.size[::-1], channels=network.channels),
            head=[str(layer) for layer in network.class_layers],
            gives_probabilities=network.sections[int(network.output_names[0])].name == "softmax",
            rules=list(freezing(network)),
            save=lambda out, _: save_weights(network, out, 0),
            suffix=".weights",
            onnx_names=(["images"], ["output"]),
        )

    def trains_itself(self, data: str | None) -> bool:
        return data is None or data.lower().endswith(".data") or is_detector(self.path)

    def takes_data(self, data: Path) -> bool:
        return not (data.is_dir() or is_table(data)) or is_detector(self.path)

    def job(self, config: TrainConfig) -> Job:
        return job.job(config)

    def check(self, config: TrainConfig) -> Summary:
        return check.check(self.path, config.data, config.weights, config.valid)

    def setup(self, config: TrainConfig) -> Setup:
        network = Network(self.path)
        return Setup(network, rules(network, config.freeze))

    def for_evaluation(self, weights: Path, data: Path | None) -> Inference:
        if data is None:
            raise FormatError(
                f"{self.path}: a .cfg does not name its images. Add --data FILE.data, or a "
                "data.yaml or a folder."
            )
        task = trained_task(self.path, weights)
        return Inference(task.network, task, valid_batches(task, task.data_file(data)))

    def for_prediction(self, weights: Path, files: Sequence[Path], names: Path | None) -> Inference:
        for file in files:
            require_file(file, "image")
        task = trained_task(self.path, weights)
        task.classes = _names(task, names)
        return Inference(task.network, task, task.for_files(files))

    def for_export(self, weights: Path) -> Exportable:
        return export.exportable(self.path, weights)


def _names(task: Detector | Classifier, path: Path | None) -> list[str] | None:
    """Read a names file or an export, or else the names that the network's run has kept."""
    if path is None:
        kept = task.network.path.with_name(job.NAMES)
        if not (is_run(kept.parent) and kept.is_file()):
            return None
        path = kept
    if is_export(path) or path.suffix.lower() == ".data":
        return task.class_names(task.data_file(path))
    return read_names(path, task.class_count, isinstance(task, Classifier))


def trained_task(cfg: Path, weights: Path | None) -> Detector | Classifier:
    with seeded(0):
        task = task_of(open_trained(cfg, weights))
    if fresh := task.network.fresh_layers:
        warn(f"{weights} has nothing for layers {some(fresh)}, which keep random values.")
    return task


def valid_batches(task: DarknetTask, files: DataFile) -> list[LoadBatch]:
    """Return the batches of the valid list, and give the task its classes' names."""
    errors, batches = ErrorList(), []
    with errors.catching():
        task.classes = task.class_names(files) or numbered(task.class_count)
    with errors.catching():
        batches = task.batches(task.dataset(files, scored_key(files), keep=False))
    errors.require_none()
    return batches

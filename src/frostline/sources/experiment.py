"""What the commands need of a model together with its data, whichever file describes them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from frostline.codecs.base_record import BaseRecord
from frostline.data.pipeline import LoadBatch
from frostline.data.requests import Item, Request
from frostline.engine.executor import Inputs, Select
from frostline.errors import FormatError, some
from frostline.plan.rules import Freeze, Rule
from frostline.run.config import TrainConfig
from frostline.run.job import Job
from frostline.sources.base import Model, ModelSource
from frostline.tasks.base import Summary, Task


class Setup(NamedTuple):
    """Holds what `explain` shows: a model with the rules that it would be trained by."""

    model: nn.Module
    rules: Sequence[Rule]
    example: Any = ()
    notes: Sequence[str] = ()
    """These are printed first, as progress."""
    footnotes: Sequence[str] = ()
    """These are part of the explanation."""
    batch: Inputs | None = None
    """What is left out of a transformer's work is measured on this, for the `select`ed outputs."""
    select: Select | None = None


class Inference(NamedTuple):
    """Holds a trained model with the batches that `eval` or `predict` puts through it."""

    model: nn.Module
    task: Task
    batches: Sequence[LoadBatch]
    rules: Sequence[Rule] = (Freeze("*"),)
    """What is frozen takes the fast path."""
    unit: Literal["pictures", "texts", "rows"] = "pictures"


@dataclass(frozen=True)
class OnnxModel:
    """Holds a model as it is used after training."""

    model: nn.Module
    example: Inputs
    """This is a batch of two, unless the model is tied to another size."""
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    """Inputs and outputs are named here if the model's code does not name them."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """The file's user needs this plain data, such as the classes."""


class NativeFormat(NamedTuple):
    suffix: str
    """A format without a suffix is a folder."""
    write: Callable[[Path], None]


class Merge(NamedTuple):
    model: nn.Module
    difference: Callable[[Path | None], float]
    """This gives the largest change in a logit. It takes the folder that the model was saved to."""


class AdapterExport(NamedTuple):
    base: BaseRecord
    write: Callable[[Path], Mapping[str, Any]]
    """This fills a folder for PEFT, and returns the arguments that loading the base needs."""
    merge: Callable[[bool], Merge]
    """This merges the adapter into the model that the other formats then write. It is told whether
    it may round the result to the type that the base is stored in."""


@dataclass(frozen=True)
class Exportable:
    state_dict: Mapping[str, Any]
    for_onnx: Callable[[], OnnxModel]
    native: NativeFormat | None = None
    files: Sequence[Path] = ()
    """The model was also read from these files, so an export must not replace them."""
    adapter: AdapterExport | None = None
    source: str = ""
    classes: Sequence[str] = ()
    """This and `source` are for the model card."""
    is_language_model: bool = False


class Experiment(ABC):
    """A recipe, or a network file that says how it is trained. Each command calls one method."""

    def complete(self, config: TrainConfig) -> TrainConfig:
        """Return the configuration with the options that the experiment's own file gives."""
        return config

    @abstractmethod
    def job(self, config: TrainConfig) -> Job:
        """Return the run that `train` carries out. Its data has been checked."""

    @abstractmethod
    def check(self, config: TrainConfig) -> Summary:
        """Read all that training would, and raise one error with every problem that is found."""

    @abstractmethod
    def setup(self, config: TrainConfig) -> Setup: ...

    @abstractmethod
    def for_evaluation(self, weights: Path, data: Path | None) -> Inference: ...

    @abstractmethod
    def for_prediction(self, weights: Path, files: Sequence[Path], names: Path | None) -> Inference:
        """Return the image files in batches. `names` is a file with the classes' names."""

    def for_request(
        self, weights: Path, request: Request, names: Path | None
    ) -> tuple[Inference, Sequence[Item]]:
        """Return the batches of `predict`, and their samples in the same order."""
        items = request.images()
        return self.for_prediction(weights, [item.file() for item in items], names), items

    @abstractmethod
    def for_export(self, weights: Path) -> Exportable: ...


class NetworkSource(ModelSource, Experiment):
    """A network file of another framework. It trains by its own settings on its own kind of data,
    and is an image classifier like any other in a recipe with other data."""

    names_its_data = True
    """If not, the file cannot be scored without `--data`."""
    takes_valid = False
    """If so, `--valid` takes the place of the validation set that its data names."""

    @property
    def path(self) -> Path:
        return Path(self.name)

    def relocated(self, move: Callable[[Path], str]) -> str:
        return move(self.path)

    def load(
        self, labels: Sequence[str] | None, pretrained: bool, arguments: Mapping[str, Any]
    ) -> Model:
        return self.as_classifier(None)

    @abstractmethod
    def as_classifier(self, weights: Path | None) -> Model: ...

    @abstractmethod
    def trains_itself(self, data: str | None) -> bool:
        """Return whether the file's own settings apply in a recipe with this `[data] train`."""

    def takes_data(self, data: Path) -> bool:
        """Return whether the file can be trained on this `--data` without a recipe."""
        return True

    def with_python_layers(self, python_layers: Mapping[str, Any]) -> "NetworkSource":
        """Return the same file, with these modules for its Python layers."""
        if python_layers:
            raise FormatError(f"{self.path}: python_layers is for Caffe's nets. Leave it out.")
        return self

    @abstractmethod
    def open(
        self,
        weights: Path | None,
        inputs: Mapping[str, Sequence[int]] | None,
        phase: str,
        stages: Sequence[str],
        level: int | None,
    ) -> nn.Module:
        """Return what `frostline.load` does."""

    @abstractmethod
    def reopen(self, weights: Path) -> tuple[nn.Module | None, Mapping[str, Tensor], Any]:
        """Return the network with the weights that a run wrote, those by name, and its probe.
        A network that needs the user's code is not built."""


def require_loaded(fresh: Sequence[str], weights: Path) -> None:
    if fresh:
        raise FormatError(
            f"{weights}: has nothing for layers {some(fresh)}, which would be exported with random "
            "values. Give weights for the whole network, such as a run's final ones."
        )

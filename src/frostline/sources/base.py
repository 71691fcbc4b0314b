"""The `ModelSource` interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from frostline.codecs.base_record import BaseRecord
from frostline.data.transforms.images import ImagePreprocessor
from frostline.plan.rules import Rule
from frostline.tasks.base import Head

_NO_LIMIT = 10**9  # A tokenizer without a limit has a huge number in its place.


@dataclass(frozen=True, kw_only=True)
class Model:
    """Holds a module with what its source knows about its input, its head and its files."""

    module: nn.Module
    head: Sequence[str] = ()
    """These modules are new, or give the classes' scores. They are trained first."""
    is_pretrained: bool | None = False
    """This is None if the source does not say."""
    tokenizer: Any = None
    """A text model has one, with the interface of transformers' tokenizers."""
    vocabulary: int | None = None
    """The model has embeddings for this many tokens."""
    ignores_padding: bool = False
    """If so, a text's main output does not depend on the length that it is padded to."""
    images: ImagePreprocessor | None = None
    """An image model was pretrained with this preprocessing."""
    read_images: Callable[[Mapping[str, Any]], ImagePreprocessor | None] | None = None
    """This stands in for `images` where those may be refused. It is given the recipe's own keys."""
    resize: Callable[[tuple[int, int]], None] | None = None
    """This is called with the rows and columns of images that the module has failed on."""
    most_tokens: int | None = None
    """The model has positions for this many tokens."""
    decoder_inputs: Callable[[Tensor], Tensor] | None = None
    """An encoder-decoder language model makes its decoder's input from the labels with this."""
    set_loss: Callable[[str], None] | None = None
    """This is told the name of the loss before `save`, if the format says what outputs mean."""
    gives_probabilities: bool = False
    rules: Sequence[Rule] = ()
    """The model's own file asks for these."""
    save: Callable[[Path, ImagePreprocessor | None], None] | None = None
    """This writes the model in its own format, with the preprocessing that it was trained with."""
    suffix: str = ""
    """The file that `save` writes has this ending. Without one, it fills a folder."""
    onnx_names: tuple[Sequence[str], Sequence[str]] = (), ()
    """These name the inputs and the outputs, where the model's code does not."""
    adapter: Any = None
    """This is the `PeftModel` around the module, once a recipe has added its adapter."""
    base: BaseRecord | None = None
    """This says what the adapter was added to."""
    is_published: bool = False
    """If so, the source gives the same values every time, but for the head."""
    revision: str | None = None
    """The weights are those of this commit on the hub."""
    new_rows: Sequence[int] = ()
    """These rows of the embedding are those of new tokens."""
    save_inputs: Callable[[Path, ImagePreprocessor | None], None] | None = None
    """This writes only the tokenizer or the preprocessing, as `save` does."""
    load_saved: Callable[[Path], nn.Module] | None = None
    """This loads what `save` wrote, in float32."""

    @property
    def token_limit(self) -> int | None:
        """The model takes at most this many tokens, if it or its tokenizer says so."""
        limits = self.most_tokens, self.tokenizer.model_max_length
        return min((limit for limit in limits if limit and limit < _NO_LIMIT), default=None)


class ModelSource(ABC):
    """Builds the model that a name stands for. A subclass needs only `load`.

    A recipe names a subclass as `[model] loader = "file.py:Class"`. Its `source` is then
    `self.name`, and `self.folder` is where the recipe's relative paths start.
    """

    head: Head = "sample"
    """The task needs this kind of head. It is set before `load` is called."""
    revision: str | None = None
    storage: str | None = None
    """These two are set likewise, from the recipe's `[model]`."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder

    @abstractmethod
    def load(
        self, labels: Sequence[str] | None, pretrained: bool, arguments: Mapping[str, Any]
    ) -> nn.Module | Model:
        """Return the module, or a `self.Model` that says more about it.

        `labels` has a name for each output that the head needs, or is None. `pretrained` is false
        if the recipe says so, or if trained weights will replace all others. `arguments` is the
        recipe's `[model] arguments`. Random values must come from PyTorch's global generator.
        """

    def can_generate(self) -> bool:
        """Return whether this is a language model, which learns texts that have no labels."""
        return False

    def known_tags(self) -> Sequence[str]:
        """Return the tags that the model's head gives, in order, if it is a tagger already."""
        return ()

    def relocated(self, move: Callable[[Path], str]) -> str:
        """Return the name, with any local file or folder in it replaced by `move(path)`."""
        return self.name

    Model = Model


def linear_layers(module: nn.Module) -> dict[str, nn.Linear]:
    return {name: m for name, m in module.named_modules() if isinstance(m, nn.Linear)}


def reset_head(
    module: nn.Module, head: Sequence[str], labels: Sequence[str], before: Sequence[str] | None
) -> None:
    """Draw new values for a head of the right size, unless it is for the very same labels."""
    for name in () if list(labels) == list(before or ()) else head:
        getattr(module.get_submodule(name), "reset_parameters", lambda: None)()

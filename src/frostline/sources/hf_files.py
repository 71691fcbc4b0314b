"""Load a model of transformers from one commit, in the type that it is to be stored in."""

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from frostline.errors import FormatError, extra
from frostline.sources.hf_deferred import blank_deferred, find_safetensors, load_deferred
from frostline.sources.stored_types import in_float32


def name_and_revision(source: str, revision: str | None) -> tuple[str, str | None]:
    """Read `hf:FOLDER`, `hf:NAME` or `hf:NAME@REVISION`. The recipe's `revision` comes first."""
    name = source.removeprefix("hf:")
    if os.path.isdir(name):  # noqa: PTH112
        return name, None
    if os.path.isabs(name):  # noqa: PTH117
        raise FormatError(f"the folder {name} does not exist. Put it back, or name a copy of it.")
    name, _, written = name.partition("@")
    return name, revision or written or None


def commit_of(hf: Any, name: str, revision: str | None) -> str | None:
    """The hub's cache keeps a commit's files in a folder of that name."""
    if os.path.isdir(name):  # noqa: PTH112
        return None
    return Path(hf.utils.cached_file(name, "config.json", revision=revision)).parent.name


def labels_of(config: Any) -> list[str]:
    return [config.id2label[number] for number in sorted(config.id2label)]


def set_labels(config: Any, labels: Sequence[str] | None) -> None:
    if labels:
        config.id2label = dict(enumerate(labels))
        config.label2id = {label: number for number, label in enumerate(labels)}


@dataclass(frozen=True)
class ModelFiles:
    name: str
    revision: str | None
    storage: str | None
    """Without one, the model is loaded in its config's type and then widened."""
    defers: bool = False

    def tokenizer(self, hf: Any) -> Any:
        given = {"revision": self.revision, "trust_remote_code": False}
        return hf.AutoTokenizer.from_pretrained(self.name, **given)

    def model(self, auto: Any, config: Any) -> tuple[Any, Any]:
        """Return the model, and what transformers says of its loading."""
        # On a GPU, transformers would otherwise fetch kernels from the hub and swap them in.
        given: dict[str, Any] = {"ignore_mismatched_sizes": True, "use_kernels": False}
        given |= {"dtype": torch.float32} if self.storage == "float32" else {}
        may_defer = self.defers and getattr(config, "quantization_config", None) is None
        if may_defer and (file := find_safetensors(self.name, self.revision)):
            module, found = load_deferred(auto, config, self.name, self.revision, file, **given)
        else:
            module, found = auto.from_pretrained(
                self.name, config=config, revision=self.revision, output_loading_info=True, **given
            )
        if self.storage == "published":
            _compute_buffers_again(auto, module)
        return module, found

    def untrained(self, auto: Any, config: Any) -> Any:
        return blank_deferred(auto, config) if self.defers else auto.from_config(config)

    def computing(self, module: nn.Module) -> nn.Module:
        return in_float32(module, keeps_halves=self.storage == "published")


def _compute_buffers_again(auto: Any, module: Any) -> None:
    """Tables that a model computes itself, such as rotary ones, may be rounded to its type."""
    accelerate, stored = extra("accelerate", "transformers", "model.storage"), module.state_dict()
    with accelerate.init_empty_weights(include_buffers=False), torch.random.fork_rng(devices=[]):
        twin = auto.from_config(copy.deepcopy(module.config), dtype=torch.float32)
    for name, buffer in twin.named_buffers():
        if name not in stored:
            module.get_buffer(name).data = buffer


@contextmanager
def quiet(hf: Any) -> Iterator[None]:
    """Silence transformers, which would warn at length of the head that is replaced on purpose."""
    logging = hf.utils.logging
    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()

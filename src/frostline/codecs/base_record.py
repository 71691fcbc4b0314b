"""Record the base that an adapter was trained on, so that its files need no copy of it."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from frostline.codecs.tensor_files import read_header, write_safetensors
from frostline.codecs.weight_folders import weights_file
from frostline.errors import FormatError, some, warn
from frostline.tensors.digests import digest, file_digest
from frostline.tensors.parts import flatten

BASE, FORMAT = "base.json", 1
_SETTINGS = (
    *("config.json", "chat_template.jinja", "tokenizer.json", "tokenizer_config.json"),
    *("tokenizer.model", "vocab.txt", "vocab.json", "merges.txt"),
)


@dataclass(frozen=True, kw_only=True)
class BaseRecord:
    source: str
    revision: str | None
    """This is the commit, if the base comes from the hub."""
    weights: str | None
    """The values of this file were put into the model before its adapter."""
    model: dict[str, Any]
    adapter: dict[str, Any]
    """This and `model` have the keys of the recipe's tables that shape the tensors."""
    is_copied: bool
    """If so, the base cannot be built again, as a random one cannot, and the files hold it."""
    sha256: dict[str, str]
    """These are the digests of the base's tensors, under the names that the run has for them."""
    files: dict[str, str] = field(default_factory=dict)
    """A folder has no commit, so these are the digests of its config and its tokenizer's files."""

    def __str__(self) -> str:
        revision = f" (revision {self.revision})" if self.revision else ""
        return f"{self.source}{revision}{f' with {self.weights}' if self.weights else ''}"

    def as_data(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}

    def as_text(self) -> bytes:
        return json.dumps(self.as_data(), indent=1).encode()

    @classmethod
    def of(cls, data: Any, path: Path) -> "BaseRecord":
        if (
            isinstance(data, dict)
            and isinstance(data.get("format"), int)
            and data["format"] > FORMAT
        ):
            raise FormatError(
                f"{path}: its base is recorded in format {data['format']}, which is newer than "
                "this frostline. Upgrade frostline."
            )
        try:
            return TypeAdapter(cls).validate_python(data)
        except ValidationError as cause:
            raise FormatError(
                f"{path}: its record of the base is damaged. Copy it again."
            ) from cause

    @classmethod
    def in_weights(cls, path: Path) -> "BaseRecord | None":
        header = read_header(path := weights_file(path))
        return cls.of(header["base"], path) if header.get("base") else None

    def supplies(self, key: str, sha256: str | None) -> bool:
        """Return whether a file may leave this tensor out, since the base has its very bytes."""
        return not self.is_copied and key in self.sha256 and self.sha256[key] == sha256

    def write_rest(self, path: Path, state: Mapping[str, Any]) -> None:
        """Write this record, and the tensors of a `state_dict` that the base does not supply."""
        tensors = flatten(state)
        known = digests_of({key: t for key, t in tensors.items() if key in self.sha256})
        rest = {key: t for key, t in tensors.items() if not self.supplies(key, known.get(key))}
        write_safetensors(path, rest, {"base": self.as_data()})

    def require_same(self, found: Mapping[str, str], holder: Path, name: str) -> None:
        """Refuse another base, which has the digests `found` and is called `name`."""
        if self.is_copied:
            return
        if other := [key for key, sha256 in self.sha256.items() if found.get(key) != sha256]:
            raise FormatError(
                f"{holder}: its adapter was trained on another base. That was {self}, and {name} "
                f"now differs from it in {len(other)} of {len(self.sha256)} tensors, such as "
                f"{some(other, 2)}. Put that base back, or name a copy of it as the model."
            )

    def warn_of_edits(self, files: Mapping[str, str], holder: Path, name: str) -> None:
        """Saving a model again rewrites these files harmlessly, so a change is not refused."""
        names = self.files | dict(files) if self.files and files else {}
        if edited := [key for key in names if files.get(key) != self.files.get(key)]:
            warn(
                f"{holder}: since its adapter was trained, {some(edited)} changed in {name}, so "
                "the model may now give other results. Undo the change, unless it is meant."
            )


def settings_of(source: str) -> dict[str, str]:
    """Return the digests of the files that go with the weights of `hf:FOLDER`."""
    paths = (Path(source.removeprefix("hf:"), name) for name in _SETTINGS)
    found = filter(os.path.isfile, paths) if source.startswith("hf:") else ()
    return {path.name: file_digest(path) for path in found}


def digests_of(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    return {key: digest(tensor) for key, tensor in tensors.items()}

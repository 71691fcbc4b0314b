"""Read `[adapter]` as one of PEFT's configurations, and choose the table where it is left out."""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from frostline.errors import extra
from frostline.recipes.document import Table

CHOSEN = "the chosen adapter"
LORA = {"r": 8, "lora_alpha": 16, "lora_dropout": 0.0}
KIND_KEYS = ("kind", "peft_type")
_SET_BY_THE_RUN = (
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision"),
    *("task_type", "runtime_config"),
)
"""A copy of an adapter_config.json has these. They follow from the model and the task."""


def peft_module() -> Any:
    return extra("peft", "transformers", "An adapter")


@contextmanager
def without_peft_notes() -> Iterator[None]:
    """Silence what PEFT says of ties and of transposed layers, both of which are dealt with."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*(fan_in_fan_out|tie_word_emb|tied|tying)")
        yield


def config_class(table: Table) -> Any:
    known = peft_module().PEFT_TYPE_TO_CONFIG_MAPPING
    if all(key in table for key in KIND_KEYS):
        raise table.error("peft_type", "give kind or peft_type, and not both.")
    key = "peft_type" if "peft_type" in table else "kind"
    return table.choice(key, {kind.value.lower(): made for kind, made in known.items()}, "lora")


def kind_of(table: Table) -> str:
    return str(table.values.get("kind", table.values.get("peft_type", "lora"))).lower()


def keywords(table: Table) -> dict[str, Any]:
    """Check and return the keys that the configuration takes."""
    fields = {f.name: f.default for f in dataclasses.fields(config_class(table)) if f.init}
    table.require_known([*KIND_KEYS, *fields])
    given = table.without(*KIND_KEYS, *_SET_BY_THE_RUN)
    for key in given.values:
        if isinstance(fields[key], bool) and not key.startswith("init"):
            table.get(key, bool)
        elif type(fields[key]) in (int, float) and not isinstance(given.values[key], list):
            table.get(key, int if key == "r" else float)
    found = dict(given.values)
    if isinstance(found.get("modules_to_save"), str):
        found["modules_to_save"] = [found["modules_to_save"]]
    return found


def takes(table: Table, key: str) -> bool:
    return any(field.name == key for field in dataclasses.fields(config_class(table)))


def as_words(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} = {shown(v)}" for key, v in values.items() if key not in KIND_KEYS)


def shown(value: Any) -> str:
    """Return a value as it would be typed, with a long list cut short."""
    if isinstance(value, list):
        return f"[{', '.join(map(shown, value[:8]))}{', ...' * (len(value) > 8)}]"
    return f'"{value}"' if isinstance(value, str) else str(value).lower()

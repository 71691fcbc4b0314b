"""Write an exported folder's model card: its base, what was frozen, and how to check that."""

import json
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from frostline import __version__
from frostline.codecs.weight_folders import is_run, read_config
from frostline.proof import ledger
from frostline.proof.names import usual_spelling
from frostline.run.saved_run import DamagedError, SavedRun
from frostline.sources.experiment import Exportable

_MOST_LINES = 40
_AUTO = {"CAUSAL_LM": "ForCausalLM", "SEQ_2_SEQ_LM": "ForSeq2SeqLM"}
_AUTO |= {"SEQ_CLS": "ForSequenceClassification", "TOKEN_CLS": "ForTokenClassification"}


@dataclass(frozen=True)
class ModelCard:
    model: Exportable
    weights: Path
    name: str
    """The exported folder has this name."""

    def write_for_adapter(self, folder: Path, arguments: Mapping[str, Any]) -> None:
        """`arguments` are those that the base's `from_pretrained` needs."""
        config = read_config(folder / "adapter_config.json")
        given = "".join(f", {key}={value!r}" for key, value in arguments.items())
        kind = f"AutoPeftModel{_AUTO.get(config['task_type'], '')}"
        call = f"{kind}.from_pretrained({json.dumps(self.name)}{given})"
        if not config["base_model_name_or_path"]:
            kind, call = "PeftModel", f"PeftModel.from_pretrained(base, {json.dumps(self.name)})"
        use = ["## Use", "", "```python", f"from peft import {kind}", "", f"model = {call}", "```"]
        if kind == "PeftModel":
            use += ["", "`base` is the model above, built with a head of the same size."]
        if classes := self.model.classes:
            use += ["", "The outputs are, in order:", "", *_block(map(json.dumps, classes))]
        self._write(folder, "adapter", "is an adapter for", use, {"library_name": "peft"})

    def write_for_model(self, folder: Path) -> None:
        if self.model.adapter is None:
            self._write(folder, "finetune", "was tuned from", [], {})
        else:
            self._write(folder, "finetune", "has an adapter merged into", [], {})

    def _write(
        self, folder: Path, relation: str, verb: str, use: list[str], front: dict[str, Any]
    ) -> None:
        adapter, source = self.model.adapter, self.model.source
        base = adapter.base if adapter else None
        repository = source.removeprefix("hf:").partition("@")[0]
        if source.startswith("hf:") and not Path(repository).is_absolute():
            front |= {"base_model": repository, "base_model_relation": relation}
        header = [f"{key}: {json.dumps(v)}" for key, v in (front | {"tags": ["frostline"]}).items()]
        lines = ["---", *header, "---", "", "# Model card", ""]
        if source:
            lines += [f"This model {verb} the following base.", "", *_block([str(base or source)])]
        lines += [f"It was trained with frostline {__version__}.", ""]
        if base:
            keys = (f"{key} = {json.dumps(value)}" for key, value in base.adapter.items())
            lines += ["The adapter has these settings.", "", *_block(keys)]
        lines += [*use, ""] if use else []
        lines += ["## What was frozen", "", *self._frozen(is_merged=bool(base) and not use)]
        if source.startswith(("hf:", "timm:")):
            pinned = (
                f"{source.partition('@')[0]}@{base.revision}" if base and base.revision else source
            )
            against = f"--base {shlex.quote(pinned)}"
            lines += ["## How to check it", ""]
            lines += [
                "This lists the tensors that have the base's values, and those that moved.",
                "",
            ]
            lines += _block([f"frostline verify {shlex.quote(self.name)} {against}"])
            lines += ["With the run's folder, this also checks the ledger of its training.", ""]
            lines += _block([f"frostline verify RUN {against}"])
        (folder / "README.md").write_text("\n".join(lines), encoding="utf-8", errors="replace")

    def _frozen(self, is_merged: bool) -> list[str]:
        if (entries := self._ledger()) is None:
            return ["The weights came without their run's ledger, so this is not known.", ""]
        free = dict.fromkeys(name for entry in entries for name in entry["free"])
        frozen = dict.fromkeys(n for entry in entries for n in entry["frozen"] if n not in free)
        lines = ["Nothing was frozen for the whole run.", ""]
        if frozen:
            claim = f"The run's ledger has {len(frozen)} tensors frozen from start to end."
            merged = " The merge has since changed those that have an adapter." * is_merged
            lines = [claim + merged, "", *_block(_grouped(frozen))]
        lines += [f"These {len(free)} could change.", "", *_block(_grouped(free))]
        return [*lines, f"The ledger's last link is `{entries[-1]['link']}`.", ""]

    def _ledger(self) -> list[ledger.Entry] | None:
        for run in filter(is_run, self.weights.absolute().parents[:2]):
            with suppress(DamagedError):
                saved = SavedRun.read(run)
                if self.weights.absolute().relative_to(run).as_posix() in saved.files():
                    return list(ledger.attempts(saved.entries))[-1]
        return None


def _grouped(names: Iterable[str]) -> list[str]:
    """Count names that differ only in a layer's number as one."""
    groups: dict[str, list[str]] = {}
    for name in map(usual_spelling, names):
        groups.setdefault(re.sub(r"(?<=\.)\d+(?=\.)", "*", name), []).append(name)
    counts = Counter({k if v[1:] else v[0]: len(v) for k, v in groups.items()})
    lines = [f"{name}  ({count})" if count > 1 else name for name, count in counts.items()]
    rest = len(lines) - _MOST_LINES
    return lines[:_MOST_LINES] + [f"and {rest} more"] * (rest > 0)


def _block(lines: Iterable[str]) -> list[str]:
    """Indented, the user's names stay text whatever they hold."""
    return [*(f"    {' '.join(line.splitlines())}" for line in lines), ""]

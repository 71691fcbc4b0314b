"""Notice two set-ups of language models that give wrong results without any error."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from frostline.errors import PlanError, some, warn
from frostline.plan.model_index import ModelIndex, join, lineage


def warn_of_rounded_frequencies(model: nn.Module) -> None:
    """Warn of rotary tables that a cast has rounded, even if another cast has widened them."""
    tables = ((name, t) for name, t in model.named_buffers() if name.endswith("inv_freq"))
    if rounded := [name for name, table in tables if _is_rounded(table)]:
        warn(
            f"The rotary frequencies in {some(rounded, 2)} were rounded to half precision, which "
            "shifts the positions in long texts. Load the model with from_pretrained(..., "
            "dtype=...), which keeps them in float32, and do not cast it with to() or half()."
        )


def _is_rounded(table: Tensor) -> bool:
    # Zero and the powers of two are exact in any precision.
    if table.is_meta or {*table.float().frexp().mantissa.flatten().tolist()} <= {0, 0.5}:
        return False
    return any(table.to(d).to(table.dtype).equal(table) for d in (torch.bfloat16, torch.float16))


class ReferenceCheck:
    """Refuses a pass with PEFT's adapters off, such as DPO's reference, if the base trains."""

    def __init__(self, model_index: ModelIndex) -> None:
        modules = model_index.modules
        layers = {n: m for n, m in modules.items() if hasattr(type(m), "adapter_layer_names")}
        self._layers = list(layers.values())
        self._adapters = {
            join(name, part)
            for name, layer in layers.items()
            for part in type(layer).adapter_layer_names  # type: ignore[attr-defined]
        }
        self._bases = {name for name, module in modules.items() if "peft_config" in vars(module)}
        self._trained: dict[str, None] = {}

    def note(self, trainable: Iterable[str]) -> None:
        """Take the names of parameters that train, now or later in the run."""
        for name in trainable if self._layers else ():
            around = {"", *lineage(name)}
            if around & self._bases and not around & self._adapters:
                self._trained[name] = None

    def before_pass(self) -> None:
        if self._trained and all(getattr(m, "disable_adapters", False) for m in self._layers):
            raise PlanError(
                f"The model is called with its adapters off, but {some(self._trained, 3)} of the "
                "base trains too, so this reference is not the untouched base. Freeze that, list "
                "its layer in modules_to_save, or give the trainer a ref_model of its own."
            )

"""Give a recipe's model its PEFT adapter.

The model keeps its own names, without PEFT's prefix, so that selectors, the ledger and the files
speak of `model.layers.0`. A head, and whatever `modules_to_save` names, trains where it is. PEFT
would train a copy, which would part a tied pair and keep a dead twin in every file.
"""

import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from frostline.errors import nearest, some
from frostline.plan.model_index import lineage
from frostline.recipes.adapter_config import (
    CHOSEN,
    LORA,
    as_words,
    config_class,
    keywords,
    kind_of,
    peft_module,
    takes,
    without_peft_notes,
)
from frostline.recipes.document import Table
from frostline.recipes.new_tokens import start_at_mean, token_layers
from frostline.recipes.recipe import Recipe
from frostline.recipes.rules import FREEZING_KINDS
from frostline.sources.base import Model
from frostline.sources.stored_types import half_layers, widen
from frostline.tasks.base import Task

_ALL_LINEAR, _TOKEN_ROWS = "all-linear", "trainable_token_indices"
_HEADS, _CLASSIFIERS = ("classifier", "score"), ("SEQ_CLS", "TOKEN_CLS")
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def choose_adapter(recipe: Recipe, model: Model, task: Task, is_blank: bool) -> bool:
    """Return whether the model gets an adapter, and write all its choices out in the recipe."""
    document = recipe.document
    if "adapter" not in document.top:
        has_plan = any(kind in document.top for kind in FREEZING_KINDS) or model.rules
        is_usual = task.head == "language" and model.is_pretrained and not has_plan
        if is_blank or recipe.declines_adapter or not is_usual:
            return False
        document.set("adapter", {}, CHOSEN)
    document.data["adapter"] = _left_open(recipe["adapter"], model) | document.data["adapter"]
    return True


def with_adapter(recipe: Recipe, model: Model, task: Task) -> Model:
    table, module, kind = recipe["adapter"], model.module, task_type(model, task)
    given, names = keywords(table), [name for name, _ in module.named_modules() if name]
    for key in ("target_modules", "exclude_modules", "modules_to_save", "feedforward_modules"):
        _require_matches(table, key, given.get(key), names)
    if half_layers(module) and kind_of(table) != "lora":
        raise recipe["model"].error("storage", "only lora computes in float32 on such a base.")
    saved = _trained_whole(model, given.get("modules_to_save", ()), kind)
    if saved and not takes(table, "modules_to_save"):
        raise table.error(None, f"{kind_of(table)} has no place for a new head. Use lora.")
    given |= {"modules_to_save": saved} if saved else {}
    whole, made = matches(saved, names), config_class(table)
    if issubclass(made, peft_module().PromptLearningConfig):
        if kind is None:
            raise table.error(None, "this kind is for text models of transformers. Use lora.")
        given["task_type"] = kind
    given |= _token_rows(table, model, whole)
    with table.running(None, f"adding the {kind_of(table)} adapter"), without_peft_notes():
        wrapper = peft_module().get_peft_model(module, config := made(**given))
    train_in_place(module, whole)
    _settle(module)
    inside = {id(tensor) for tensor in module.parameters()}
    is_inside = all(id(tensor) in inside for tensor in wrapper.parameters())
    if not is_inside or config.is_prompt_learning or given.get("alora_invocation_tokens"):
        module = _ThroughWrapper(module, wrapper)
    return replace(model, module=module, adapter=wrapper)


def task_type(model: Model, task: Task) -> str | None:
    """Return PEFT's name for what a text model of transformers does."""
    if model.tokenizer is None or not hasattr(model.module, "config"):
        return None
    if task.head == "language":
        return "SEQ_2_SEQ_LM" if model.decoder_inputs else "CAUSAL_LM"
    return "SEQ_CLS" if task.head == "sample" else "TOKEN_CLS"


def describe_adapter(recipe: Recipe, model: Model) -> list[str]:
    count = len(model.new_rows)
    tokens = [f"Vocabulary: {count:,} new token{'s' * (count > 1)}. The others keep their rows."]
    if model.adapter is None:
        return tokens if count else []
    table = recipe["adapter"]
    trained = sum(tensor.numel() for tensor in model.module.parameters() if tensor.requires_grad)
    words = ", with ".join(filter(None, (kind_of(table), as_words(table.values))))
    head = f", and the head ({some(model.head)})" if model.head else ""
    lines = [f"Adapter: {words}{head}. It has {trained:,} parameters; the base stays frozen."]
    if table.where() == CHOSEN:
        lines += ["  It was chosen for this run. To go without, add --set adapter=false."]
    return tokens + lines if count else lines


def _left_open(table: Table, model: Model) -> dict[str, Any]:
    """Return the values that stand for absent keys. Other kinds than LoRA keep PEFT's own."""
    keywords(table)
    is_lora, is_known = kind_of(table) == "lora", hasattr(model.module, "config")
    found: dict[str, Any] = {} if "peft_type" in table else {"kind": "lora"}
    found |= LORA if is_lora else {}
    has_targets = "target_modules" in table or "target_parameters" in table
    if takes(table, "target_modules") and not has_targets and (is_lora or not is_known):
        found["target_modules"] = _usual_targets(model)
    if takes(table, "feedforward_modules") and not is_known:
        found["feedforward_modules"] = []
    if takes(table, "num_virtual_tokens"):
        found["num_virtual_tokens"] = 16
    return found


def _usual_targets(model: Model) -> str | list[str]:
    """A convolutional net has no linear layer but its head."""
    modules = model.module.named_modules()
    body = {name: m for name, m in modules if set(model.head).isdisjoint(lineage(name))}
    # PyTorch's attention reads the weight of its `out_proj`, and never calls that layer.
    uncalled = [m.out_proj for m in body.values() if isinstance(m, nn.MultiheadAttention)]
    linear = [name for name, m in body.items() if isinstance(m, nn.Linear) and m not in uncalled]
    if model.tokenizer is not None or linear:
        return linear if uncalled else _ALL_LINEAR
    return [name for name, m in body.items() if isinstance(m, _CONVOLUTIONS) and m.groups == 1]


def matches(targets: str | Iterable[str], names: Sequence[str]) -> list[str]:
    """As for PEFT, one text is a regular expression, and a list has the ends of names."""
    if isinstance(targets, str):
        return [name for name in names if re.fullmatch(targets, name)]
    ends = tuple(f".{target}" for target in targets)
    return [name for name in names if f".{name}".endswith(ends)]


def _require_matches(table: Table, key: str, targets: Any, names: Sequence[str]) -> None:
    """PEFT is content if any one of the targets matches."""
    if key not in table or targets == _ALL_LINEAR:
        return
    table.get(key, str | tuple[str, ...])
    ends = dict.fromkeys([*(name.rpartition(".")[2] for name in names), *names])
    for target in [targets] if isinstance(targets, str) else targets:
        with table.running(key, f"reading {key}"):
            found = matches(target if isinstance(targets, str) else [target], names)
        if not found and isinstance(targets, str) and matches([target], names):
            raise table.error(
                key, f'one text is a regular expression for whole names. Write ["{target}"].'
            )
        if not found:
            raise table.error(
                key, f'"{target}" matches no module. Nearest names: {nearest(target, ends)}.'
            )


def _trained_whole(model: Model, asked: Sequence[str], kind: str | None) -> list[str]:
    """Return the value of `modules_to_save`. What is tied to such a module trains with it."""
    modules = dict(model.module.named_modules())
    # PEFT takes these from the file whenever it loads a classifier.
    usual = [name for name in _HEADS if kind in _CLASSIFIERS and matches([name], list(modules))]
    found = matches(saved := [*asked, *usual, *model.head], list(modules))
    trained = {id(tensor) for name in found for tensor in modules[name].parameters()}
    saved += [
        name
        for name, module in modules.items()
        if name not in found and not trained.isdisjoint(map(id, module.parameters(recurse=False)))
        if set(found).isdisjoint(lineage(name))
    ]
    return [n for n in dict.fromkeys(saved) if set(saved).isdisjoint(list(lineage(n))[1:])]


def _token_rows(table: Table, model: Model, whole: Sequence[str]) -> dict[str, Any]:
    """Return the keyword that trains new tokens' rows, in the tables that do not train whole."""
    if not model.new_rows:
        return {}
    layers = [name for name in token_layers(model.module) if name not in whole]
    if layers and not takes(table, _TOKEN_ROWS):
        raise table.error(None, f"{kind_of(table)} cannot train the rows of new tokens. Use lora.")
    rows = sorted({*model.new_rows, *table.get(_TOKEN_ROWS, tuple[int, ...], ())})
    return {_TOKEN_ROWS: dict.fromkeys(layers, rows)} if layers else {}


def _settle(module: nn.Module) -> None:
    """Put right what PEFT leaves to its caller."""
    widen(parameter for parameter in module.parameters() if parameter.requires_grad)
    layers: Iterable[Any] = module.modules()
    for layer in layers:
        if isinstance(layer, nn.TransformerEncoderLayer):
            # Without a hook, its fused kernel would read the weights and pass the adapters by.
            layer.register_forward_pre_hook(lambda *_: None)
        for rows in getattr(layer, "trainable_tokens_delta", {}).values():
            rows.data = start_at_mean(rows, layer.get_base_layer().weight)


def train_in_place(module: nn.Module, whole: Sequence[str]) -> None:
    for name, inner in list(module.named_modules()):
        if isinstance(inner, peft_module().utils.ModulesToSaveWrapper):
            module.set_submodule(name, inner.original_module)
    for name in whole:
        module.get_submodule(name).requires_grad_(True)


class _ThroughWrapper(nn.Module):
    """Has the model's tensors under their own names, and beside them those that only PEFT's wrapper
    holds, such as a prompt encoder. Calls go through the wrapper."""

    def __init__(self, module: nn.Module, wrapper: Any) -> None:
        super().__init__()
        self.hidden = module, wrapper  # In a tuple, they are not submodules.
        for name, parameter in module.named_parameters(recurse=False):
            self.register_parameter(name, parameter)
        stored = module.state_dict()
        for name, buffer in module.named_buffers(recurse=False):
            self.register_buffer(name, buffer, persistent=name in stored)
        known = {wrapper.base_model, *module.modules()}
        more = (*wrapper.named_children(), *wrapper.base_model.named_children())
        for name, child in (*module.named_children(), *(n for n in more if n[1] not in known)):
            self.add_module(name, child)
        self.config = getattr(module, "config", None)
        self.generation_config = getattr(module, "generation_config", None)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.hidden[0].training = self.training
        return self.hidden[1](*args, **kwargs)

    def generate(self, **kwargs: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Position ids are not supported")
            return self.hidden[1].generate(**kwargs)

"""`hf:NAME`: a model of transformers with its processor or tokenizer, and a new head."""

import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from frostline.data.transforms.images import ImagePreprocessor
from frostline.errors import FormatError, extra, nearest, some
from frostline.sources import padding, tagging
from frostline.sources.base import Model, ModelSource, linear_layers, reset_head
from frostline.sources.hf_deferred import save_in_parts
from frostline.sources.hf_files import (
    ModelFiles,
    commit_of,
    labels_of,
    name_and_revision,
    quiet,
    set_labels,
)
from frostline.sources.image_processors import read_processor, write_processor
from frostline.sources.positions import PositionInterpolation


class TransformersSource(ModelSource):
    """NAME is on the hub, or a folder. With a head for whole samples, it becomes an image
    classifier if its architecture has one, and else a text classifier."""

    defers = False
    """If so, the model may be too large for one process, and its weights stay on disk."""

    def load(
        self, labels: Sequence[str] | None, pretrained: bool, arguments: Mapping[str, Any]
    ) -> Model:
        hf, config = self._config(arguments)
        name, revision = name_and_revision(self.relocated(str), self.revision)
        with quiet(hf):
            files = ModelFiles(name, commit_of(hf, name, revision), self.storage, self.defers)
        model = self._build(hf, files, config, labels, pretrained)
        return replace(
            model,
            is_published=pretrained,
            revision=files.revision,
            save_inputs=partial(_save_inputs, model.tokenizer),
            load_saved=partial(_load_saved, hf, type(model.module), self.defers)
            if model.tokenizer
            else None,
        )

    def _build(
        self,
        hf: Any,
        files: ModelFiles,
        config: Any,
        labels: Sequence[str] | None,
        pretrained: bool,
    ) -> Model:
        name = files.name
        with quiet(hf):
            if self.head == "language":
                return _language_model(hf, files, config, pretrained)
            if self.head == "token":
                return _tagger(hf, files, config, labels or (), pretrained)
            _require_classifier(hf, name, config)
            takes_images = type(config) in hf.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
            before = labels_of(config)
            set_labels(config, labels)
            auto, tokenizer = hf.AutoModelForImageClassification, None
            if not takes_images:
                auto = hf.AutoModelForSequenceClassification
                tokenizer = files.tokenizer(hf)
                padding.choose_pad_token(tokenizer, config)
            module, new = _module(auto, files, config, pretrained)
            ignores_padding = bool(tokenizer) and padding.hide_padding(
                tokenizer, files.computing(module)
            )
        layers = linear_layers(module)
        last = [n for n, layer in layers.items() if layer.out_features == config.num_labels][-1:]
        if labels and not set(last) & set(new):
            reset_head(module, last, labels, before)
        positions = PositionInterpolation(module)
        return Model(
            module=files.computing(module),
            read_images=partial(_read_images, hf, name) if takes_images else None,
            resize=positions.enable,
            tokenizer=tokenizer,
            vocabulary=None if takes_images else padding.vocabulary_size(config),
            most_tokens=None if takes_images else _most_tokens(module),
            ignores_padding=ignores_padding,
            head=list(dict.fromkeys([*new, *last])),
            is_pretrained=pretrained,
            save=partial(_save, hf, positions, tokenizer),
            set_loss=partial(_set_problem_type, module.config),
        )

    def can_generate(self) -> bool:
        return _generator_class(*self._config({})) is not None

    def known_tags(self) -> Sequence[str]:
        return tagging.known_tags(self._config({})[1])

    def relocated(self, move: Callable[[Path], str]) -> str:
        for start in (self.folder, Path()):
            if os.path.isdir(folder := start / self.name.removeprefix("hf:")):  # noqa: PTH112
                return f"hf:{move(folder.resolve())}"
        return self.name

    def _config(self, arguments: Mapping[str, Any]) -> tuple[Any, Any]:
        """Return the transformers package, and the model's config with these keys changed."""
        name, revision = name_and_revision(self.relocated(str), self.revision)
        hf = extra("transformers", "transformers", f"hf:{name}")
        with quiet(hf):
            config = hf.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
            for key, value in arguments.items():
                if not hasattr(config, key):
                    near = nearest(key, vars(config))
                    raise FormatError(f"its config has no {key}. Nearest: {near}.")
                setattr(config, key, value)
        return hf, config


def _require_classifier(hf: Any, name: str, config: Any) -> None:
    kinds = hf.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING, hf.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    if not any(type(config) in kind for kind in kinds):
        raise FormatError(
            f"{name} is a {config.model_type} model, which classifies neither images nor "
            "texts. Build it in a function, and give package.module:function."
        )


def _generator_class(hf: Any, config: Any) -> Any:
    """An encoder such as BERT can be built as a decoder too, but has not learnt to be one."""
    kind = type(config)
    if config.is_encoder_decoder:
        is_seq2seq = kind in hf.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
        return hf.AutoModelForSeq2SeqLM if is_seq2seq else None
    is_encoder = kind in hf.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    is_decoder = kind in hf.MODEL_FOR_CAUSAL_LM_MAPPING and not is_encoder
    return hf.AutoModelForCausalLM if is_decoder else None


def _language_model(hf: Any, files: ModelFiles, config: Any, pretrained: bool) -> Model:
    if (auto := _generator_class(hf, config)) is None:
        raise FormatError(
            f"{files.name} is a {config.model_type} model, which cannot write texts. Use a "
            "language model, or give data with labels."
        )
    tokenizer = files.tokenizer(hf)
    module, new = _module(auto, files, config, pretrained)
    return Model(
        module=files.computing(module),
        tokenizer=tokenizer,
        vocabulary=padding.vocabulary_size(config),
        most_tokens=_most_tokens(module),
        decoder_inputs=partial(_decoder_inputs, module) if config.is_encoder_decoder else None,
        head=new,
        is_pretrained=pretrained,
        save=partial(_save, hf, PositionInterpolation(module), tokenizer),
    )


def _tagger(
    hf: Any, files: ModelFiles, config: Any, tags: Sequence[str], pretrained: bool
) -> Model:
    auto, before = hf.AutoModelForTokenClassification, tagging.known_tags(config)
    tokenizer = tagging.configure(hf, files, config, tags)
    module, new = _module(auto, files, config, pretrained)
    last = list(linear_layers(module))[-1:]
    if last[0] not in new:
        tagging.fit_head(module.get_submodule(last[0]), tags, before)
    return Model(
        module=files.computing(module),
        tokenizer=tokenizer,
        vocabulary=padding.vocabulary_size(config),
        most_tokens=_most_tokens(module),
        head=list(dict.fromkeys([*new, *last])),
        is_pretrained=pretrained,
        save=partial(_save, hf, PositionInterpolation(module), tokenizer),
    )


def _decoder_inputs(module: Any, labels: Any) -> Any:
    """Most models shift their labels themselves. The others start with the token that they name."""
    if hasattr(module, "prepare_decoder_input_ids_from_labels"):
        return module.prepare_decoder_input_ids_from_labels(labels=labels)
    shifted = labels.roll(1, 1)
    shifted[:, 0] = module.config.decoder_start_token_id
    return shifted.masked_fill(shifted < 0, module.config.pad_token_id)


def _module(auto: Any, files: ModelFiles, config: Any, pretrained: bool) -> tuple[Any, list[str]]:
    """Return the model, and those of its modules that the file had nothing for."""
    if not pretrained:
        return files.untrained(auto, config), []
    module, found = files.model(auto, config)
    unfit = sorted(key if isinstance(key, str) else key[0] for key in found["mismatched_keys"])
    if lost := [key for key in unfit if key.startswith(f"{module.base_model_prefix}.")]:
        raise FormatError(
            f"with these arguments, the pretrained {some(lost)} would no longer fit. Remove them, "
            "or set pretrained = false. For pictures of another size, set data.size."
        )
    new = {*found["missing_keys"], *unfit}
    owners = (key.rpartition(".")[0] or key for key, _ in module.named_parameters() if key in new)
    return module, list(dict.fromkeys(owners))


def _read_images(hf: Any, name: str, given: Mapping[str, Any]) -> ImagePreprocessor | None:
    with quiet(hf):
        return read_processor(name, given)


def _most_tokens(module: Any) -> int | None:
    """Models such as RoBERTa count their positions from after the pad token's."""
    count = getattr(module.config.get_text_config(), "max_position_embeddings", None)
    tables = (m for name, m in module.named_modules() if name.endswith("position_embeddings"))
    skipped = getattr(next(tables, None), "padding_idx", None)
    return count - (0 if skipped is None else skipped + 1) if count and count > 0 else None


def _set_problem_type(config: Any, loss: str) -> None:
    """Pipelines choose by this between a sigmoid, a softmax and neither."""
    if "binary" in loss or "bce" in loss:
        config.problem_type = "multi_label_classification"
    else:
        config.problem_type = "regression" if loss in ("mse", "l1") else None


def _save(
    hf: Any,
    positions: PositionInterpolation,
    tokenizer: Any,
    folder: Path,
    images: ImagePreprocessor | None,
) -> None:
    with quiet(hf):
        model = positions.for_export(images.channels if images else 0)
        # A model that was dequantised for a merge cannot go back to its file's layout.
        is_as_loaded = not getattr(model, "is_quantized", False) or hasattr(model, "hf_quantizer")
        save_in_parts(model, folder, save_original_format=is_as_loaded)
        for file in folder.glob("*.safetensors"):  # safetensors lets only their owner read them.
            with suppress(OSError):
                shutil.copymode(folder / "config.json", file)
        _save_inputs(tokenizer, folder, images)


def _save_inputs(tokenizer: Any, folder: Path, images: ImagePreprocessor | None) -> None:
    if tokenizer:
        tokenizer.save_pretrained(folder)
    if images:
        write_processor(folder, images)


def _load_saved(hf: Any, kind: Any, defers: bool, folder: Path) -> Any:
    with quiet(hf):
        if defers:
            files, auto = (
                ModelFiles(str(folder), None, "float32", True),
                SimpleNamespace(from_config=kind),
            )
            return files.model(auto, kind.config_class.from_pretrained(folder))[0]
        return kind.from_pretrained(folder, dtype=torch.float32)

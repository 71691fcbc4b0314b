"""`timm:NAME` and `hf:NAME`: a pretrained model with its preprocessing, and a new head."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image
from torch import nn

from frostline.data.labelled.pictures import Preparation
from frostline.errors import FormatError, extra, nearest, some
from frostline.formats.recipes.model import Model, linear_layers

_CONVNEXT_STRETCHES_FROM = 384


def from_timm(
    name: str, classes: Sequence[str] | None, pretrained: bool, arguments: Mapping[str, Any]
) -> Model:
    try:
        timm = extra("timm", "timm", f"timm:{name}")
    except RuntimeError as cause:
        raise FormatError(
            f"timm cannot be imported: {cause}. It needs a torchvision that was built for this "
            "PyTorch: install the two together, both for CPU or both for CUDA."
        ) from cause
    name = name.removeprefix("timm/")
    if ":" not in name and not timm.is_model(name):
        raise FormatError(f"timm has no {name}. Nearest: {nearest(name, timm.list_models())}.")
    sized = {"num_classes": len(classes)} if classes else {}
    module = timm.create_model(name, pretrained=pretrained, **{**sized, **arguments})
    last = module.get_classifier()
    parts = last if isinstance(last, tuple) else (last,)
    head = [n for n, inner in module.named_modules() if any(inner is part for part in parts)]
    known = module.pretrained_cfg
    if classes and len(classes) == known.get("num_classes"):
        _renew(module, head, classes, known.get("label_names"))

    def save(folder: Path, pictures: Preparation | None) -> None:
        if pictures:
            module.pretrained_cfg = {k: v for k, v in known.items() if "test_" not in k} | {
                "input_size": (pictures.channels, *pictures.size),
                "crop_pct": pictures.crop,
                "crop_mode": "squash" if pictures.stretch else "center",
                **{key: getattr(pictures, key) for key in ("interpolation", "mean", "std")},
            }
        labels = {"label_names": list(classes)} if classes else {}
        timm.models.save_for_hf(
            module, folder, labels, model_args=dict(arguments) or None, safe_serialization=True
        )

    pictures = timm_pictures(module)
    return Model(module=module, pictures=pictures, head=head, is_pretrained=pretrained, save=save)


def timm_pictures(module: nn.Module) -> Preparation | None:
    known: Any = getattr(module, "pretrained_cfg", None)
    if not isinstance(known, Mapping) or "input_size" not in known:
        return None
    channels, *size = known["input_size"]
    built = getattr(getattr(module, "patch_embed", None), "img_size", None)
    return Preparation(
        size=tuple(built or size),
        channels=channels,
        crop=min(1.0, known.get("crop_pct") or 0.875),
        stretch=known.get("crop_mode") == "squash",
        interpolation=known.get("interpolation", "bilinear"),
        mean=tuple(known.get("mean", (0.0,))),
        std=tuple(known.get("std", (1.0,))),
    )


def from_hf(
    name: str, classes: Sequence[str] | None, pretrained: bool, arguments: Mapping[str, Any]
) -> Model:
    """An image classifier if its kind has one, and else a text classifier."""
    hf = extra("transformers", "transformers", f"hf:{name}")
    with _quiet(hf):
        config = hf.AutoConfig.from_pretrained(name, trust_remote_code=False)
        for key, value in arguments.items():
            if not hasattr(config, key):
                raise FormatError(
                    f"its config has no {key}. Nearest: {nearest(key, vars(config))}."
                )
            setattr(config, key, value)
        sees = type(config) in hf.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
        if not sees and type(config) not in hf.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            raise FormatError(
                f"{name} is a {config.model_type} model, which classifies neither images nor "
                "texts. Build it in a function, and give package.module:function."
            )
        maker = (
            hf.AutoModelForImageClassification if sees else hf.AutoModelForSequenceClassification
        )
        before = [config.id2label[number] for number in sorted(config.id2label)]
        if classes:
            config.id2label = dict(enumerate(classes))
            config.label2id = {label: number for number, label in enumerate(classes)}
        tokenizer = None if sees else _tokenizer(hf, name, config)
        module, new = (
            _weights(maker, name, config) if pretrained else (maker.from_config(config), [])
        )
        pictures = _hf_pictures(hf, name, config) if sees else None
    last = [n for n, m in linear_layers(module).items() if m.out_features == config.num_labels][-1:]
    if classes and not set(last) & set(new):
        _renew(module, last, classes, before)
    return Model(
        module=module.float(),
        pictures=pictures,
        tokenizer=tokenizer,
        head=list(dict.fromkeys([*new, *last])),
        is_pretrained=pretrained,
        save=partial(_save_hf, hf, module, tokenizer),
    )


def _renew(module: nn.Module, head: Sequence[str], classes: Sequence[str], before: Any) -> None:
    """A head of the right size is kept only if it is for the very same classes."""
    for name in () if list(classes) == list(before or ()) else head:
        getattr(module.get_submodule(name), "reset_parameters", lambda: None)()


def _weights(maker: Any, name: str, config: Any) -> tuple[Any, list[str]]:
    """The model, and those of its modules that the file had nothing for."""
    module, found = maker.from_pretrained(
        name, config=config, ignore_mismatched_sizes=True, output_loading_info=True
    )
    unfit = sorted(key if isinstance(key, str) else key[0] for key in found["mismatched_keys"])
    if lost := [key for key in unfit if key.startswith(f"{module.base_model_prefix}.")]:
        raise FormatError(
            f"with these arguments, the pretrained {some(lost)} would no longer fit. Remove them, "
            "or set pretrained = false."
        )
    new = {*found["missing_keys"], *unfit}
    owners = (key.rpartition(".")[0] or key for key, _ in module.named_parameters() if key in new)
    return module, list(dict.fromkeys(owners))


def _tokenizer(hf: Any, name: str, config: Any) -> Any:
    tokenizer = hf.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = tokenizer.pad_token_id
    return tokenizer


def _hf_pictures(hf: Any, name: str, config: Any) -> Preparation | None:
    """Read from its settings, since many of the processors' classes need torchvision."""
    try:
        known, _ = hf.ImageProcessingMixin.get_image_processor_dict(name)
    except OSError:
        if Path(name).is_dir():
            return None
        raise
    kind = str(known.get("image_processor_type") or known.get("feature_extractor_type"))
    scaled, is_shorter_side = _sides(known.get("size") or getattr(config, "image_size", 224))
    cut = known.get("crop_size") if known.get("do_center_crop", True) else None
    size, crop = scaled, 1.0
    if kind.startswith("ConvNext") or known.get("crop_pct"):
        is_shorter_side = scaled[0] < _CONVNEXT_STRETCHES_FROM
        crop = (known.get("crop_pct") or 0.875) if is_shorter_side else 1.0
    elif cut:
        size = _sides(cut)[0]
        crop = min(1.0, size[0] / scaled[0])
        is_shorter_side |= isinstance(known.get("size"), int) and kind.startswith(("CLIP", "Bit"))
    unit = 255 * (known.get("rescale_factor", 1 / 255) if known.get("do_rescale", True) else 1)
    usual = (("image_mean", 0.5), ("image_std", 0.5)) if known.get("do_normalize", True) else ()
    given = [known.get(key, default) for key, default in usual] or [0.0, 1.0]
    mean, std = (
        tuple(round(v / unit, 9) for v in (g if isinstance(g, list) else [g])) for g in given
    )
    method = Image.Resampling(known.get("resample", 2)).name.lower()
    return Preparation(
        size=size,
        channels=getattr(config, "num_channels", 3),
        crop=crop,
        stretch=not is_shorter_side,
        interpolation=method if method in ("nearest", "bicubic", "lanczos") else "bilinear",
        mean=mean,
        std=std,
        bgr=bool(known.get("do_flip_channel_order")),
    )


def _sides(size: Any) -> tuple[tuple[int, int], bool]:
    """Rows and columns, and whether they stand for the shorter side."""
    if not isinstance(size, Mapping):
        return (tuple(size) if isinstance(size, list) else (size, size)), False
    if side := size.get("shortest_edge"):
        return (side, side), True
    return (size["height"], size["width"]), False


def _save_hf(hf: Any, module: Any, tokenizer: Any, folder: Path, p: Preparation | None) -> None:
    """The processor named here can say all that a recipe may have changed, but for `bgr`."""
    with _quiet(hf):
        module.save_pretrained(folder)
        if tokenizer:
            tokenizer.save_pretrained(folder)
    if p:
        rows, columns = p.scaled_size
        settings = {
            "image_processor_type": "BitImageProcessor",
            "size": {"height": rows, "width": columns} if p.stretch else {"shortest_edge": rows},
            "do_center_crop": True,
            "crop_size": {"height": p.size[0], "width": p.size[1]},
            "do_convert_rgb": p.channels == 3,
            "resample": int(Image.Resampling[p.interpolation.upper()]),
            "image_mean": p.mean * (p.channels // len(p.mean)),
            "image_std": p.std * (p.channels // len(p.std)),
        }
        (folder / "preprocessor_config.json").write_text(json.dumps(settings, indent=1))


@contextmanager
def _quiet(hf: Any) -> Iterator[None]:
    """It would warn at length of the head that we replace on purpose."""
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

"""Turn an image processor of transformers into an `ImagePreprocessor`, and back for an export.

Neither direction is trusted until both sides have given the same values for several probe images.
Where a recipe's keys can say how the processor scales and cuts, they do, so that a user can change
them. Otherwise the processor itself does that part.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from frostline.data.images import Pixels
from frostline.data.transforms.images import ImagePreprocessor
from frostline.data.transforms.processors import Processor, processor_of, summary
from frostline.errors import FormatError, warn

_PROBES, _LARGEST_SIDE = ((0.6, 0.7), (2.1, 1.2), (1, 1), (0.5, 3.9)), 256
"""These are rows and columns, as multiples of the model's side, or of that many if it is more."""
_TOLERANCE = 0.01  # This is in steps of a byte.
_INTERPOLATIONS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_ORDINARY = "do_resize", "do_center_crop", "do_rescale", "do_normalize", "do_convert_rgb"
_OWN_KEYS = "To prepare pictures in your own way, set data.size, data.mean and data.std."


def read_processor(name: str, given: Mapping[str, Any]) -> ImagePreprocessor | None:
    """Return the preprocessing of the model in this folder or repository, if it has any.
    `given` has the recipe's keys, which can stand in for what cannot be followed."""
    files = "preprocessor_config.json", "processor_config.json"
    if Path(name).is_dir() and not any(Path(name, file).is_file() for file in files):
        return None
    try:
        return matching(processor_of(_settings(name)), "size" in given)
    except FormatError as cause:
        if given.keys() >= {"size", "mean", "std"}:
            return None
        raise FormatError(f"{name}: {cause}") from cause


def matching(processor: Processor, has_size: bool = False) -> ImagePreprocessor:
    """Return what gives the processor's values. With `has_size`, its size need not be fixed."""
    settings, channels = processor.settings, processor.channels
    try:
        colours, size = processor.colours, processor.size
        probes = list(_probes(size, channels))
        wanted = [processor(probe) for probe in probes]
    except FormatError as cause:
        raise _refusal(processor, str(cause), _OWN_KEYS) from cause
    plain = ImagePreprocessor(
        size=size,
        channels=len(wanted[0][0, 0]),
        interpolation=_INTERPOLATIONS.get(settings.get("resample", 2), "bilinear"),
        mean=colours.mean,
        std=colours.std,
        bgr=colours.bgr,
    )
    if any(values.shape[:2] != size for values in wanted):
        if has_size:
            return plain
        problem = "the size that it gives depends on the picture, but a batch needs one size"
        remedy = "Set data.size, to scale each picture and cut out its centre."
        raise _refusal(processor, problem, remedy, "do_resize", "do_center_crop")
    choices = [
        replace(plain, crop=crop, stretch=stretch)
        for crop in _crops(settings, size)
        for stretch in (False, True)
    ]
    for choice in (*choices, replace(plain, processor=json.dumps(settings))):
        if all(_gives(choice, *pair) for pair in zip(probes, wanted, strict=True)):
            return choice
    problem = "some of its values are not those of any colour, as when it pads after normalising"
    raise _refusal(processor, problem, _OWN_KEYS)


def write_processor(folder: Path, images: ImagePreprocessor) -> None:
    """Write a processor that gives what `images` does, or else warn, and write none."""
    probes = list(_probes(images.size, images.channels))
    for settings in _exports(images):
        with suppress(FormatError):
            processor = Processor(text := json.dumps(settings, indent=1))
            if all(_gives(images, probe, processor(probe)) for probe in probes):
                (folder / "preprocessor_config.json").write_text(text)
                return
    keys = ", ".join(f"{key} = {json.dumps(value)}" for key, value in images.as_keys().items())
    warn(
        "The export has no image processor, because none was found that gives what this model "
        f"was trained with: {keys}. Prepare its pictures in that way yourself."
    )


def _settings(name: str) -> str:
    """Return all of the processor's settings as JSON, with its class's defaults."""
    # The top-level name of this class asks for torchvision, which it does not need.
    auto = import_module("transformers.models.auto.image_processing_auto").AutoImageProcessor
    try:
        return auto.from_pretrained(name, backend="pil", trust_remote_code=False).to_json_string()
    except (ImportError, KeyError, TypeError, ValueError, AttributeError) as cause:
        raise FormatError(
            f"the processor that its image_processor_type names cannot be loaded: "
            f"{summary(cause)}. {_OWN_KEYS}"
        ) from cause


def _crops(settings: Mapping[str, Any], size: tuple[int, int]) -> list[float]:
    """Return the shares of the scaled image that processors with such settings are known to cut."""
    sides, share = settings.get("size"), settings.get("crop_pct") or 0.875
    side = isinstance(sides, dict) and (sides.get("shortest_edge") or sides.get("height"))
    scaled = [side, int(side / share)] if side else []
    crops = dict.fromkeys((1.0, *(size[0] / one for one in scaled), share))
    return [crop for crop in crops if 0 < crop <= 1]


def _exports(images: ImagePreprocessor) -> Iterator[dict[str, Any]]:
    """Yield settings that may give what `images` does."""
    colours = {
        "image_mean": images.mean * (images.channels // len(images.mean)),
        "image_std": images.std * (images.channels // len(images.std)),
    }
    if images.processor:
        yield (own := json.loads(images.processor))
        yield own | colours | {"do_normalize": True}
    rows, columns = images.scaled_size
    shape = {
        "size": {"height": rows, "width": columns} if images.stretch else {"shortest_edge": rows},
        "do_center_crop": True,
        "crop_size": {"height": images.size[0], "width": images.size[1]},
        "do_convert_rgb": images.channels == 3,
        "resample": int(Image.Resampling[images.interpolation.upper()]),
    }
    yield {"image_processor_type": "BitImageProcessor"} | shape | colours
    flipped = {"do_flip_channel_order": True, "rescale_factor": 1 / 255 / images.std[0]}
    yield {"image_processor_type": "MobileViTImageProcessor"} | shape | flipped


def _probes(size: tuple[int, int], channels: int) -> Iterator[Pixels]:
    """Yield images of noise, in which a shift by a part of a pixel shows."""
    rng, side = np.random.default_rng(0), min(max(8, *size), _LARGEST_SIDE)
    larger = int(1.2 * size[0]) + 2, int(1.5 * size[1]) + 3
    for shape in (*((int(rows * side), int(columns * side)) for rows, columns in _PROBES), larger):
        yield rng.integers(0, 256, (*shape, channels), np.uint8)


def _gives(images: ImagePreprocessor, probe: Pixels, wanted: Any) -> bool:
    values = images.batch([images.centre(images.scaled(probe))])[0].permute(1, 2, 0).numpy()
    if values.shape != wanted.shape:
        return False
    return bool((np.abs(values - wanted) * images.std).max() * 255 <= _TOLERANCE)


def _refusal(processor: Processor, problem: str, remedy: str, *keys: str) -> FormatError:
    """The message names the size, these keys, and each unusual step that is switched on."""
    settings = processor.settings
    steps = [key for key, on in settings.items() if key.startswith("do_") and on]
    named = ["size", *keys, *(key for key in steps if key not in _ORDINARY)]
    shown = ", ".join(f"{key} = {json.dumps(settings.get(key))}" for key in named)
    return FormatError(
        f"its image processor, {processor.name} with {shown}, cannot be used: {problem}. {remedy}"
    )

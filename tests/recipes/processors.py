"""Hold frostline against every image processor: `python -m tests.recipes.processors [CLASS...]`.

Each class is tried with its defaults. Those of image classifiers are also tried with each of their
switches turned over. The images are not those that frostline probes with.
"""

import sys
import warnings
from collections import Counter, defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import transformers as hf
from PIL import Image
from transformers.models.auto.image_processing_auto import (
    IMAGE_PROCESSOR_MAPPING_NAMES,
    AutoImageProcessor,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

from frostline.errors import FormatError, FrostlineWarning
from frostline.sources.image_processors import read_processor, write_processor

BY_KEYS, BY_ITSELF = "matches, by a recipe's keys", "matches, and scales by itself"
REFUSED, DIFFERS, UNLOADED = "is refused", "differs", "does not load"
SHAPES = (375, 500), (641, 427), (31, 45), (97, 97), (60, 410)


def classes():
    files = Path(hf.__file__).parent.glob("models/*/image_processing_*.py")
    names = {name.removesuffix("Pil") for file in files for name in _defined_in(file)}
    return sorted(names)


def _defined_in(file):
    lines = (line for line in file.read_text().splitlines() if line.startswith("class "))
    names = (line.split()[1].partition("(")[0] for line in lines)
    return [name for name in names if name.removesuffix("Pil").endswith("ImageProcessor")]


def gap(images, *processors):
    """Return the largest difference from the processors' values, as a share of their scale."""
    worst, rng = 0.0, np.random.default_rng(1)
    for shape in SHAPES:
        pixels = rng.integers(0, 256, (*shape, 3), np.uint8)
        ours = images.batch([images.centre(images.scaled(pixels))])
        for processor in processors:
            theirs = processor(Image.fromarray(pixels), return_tensors="pt")["pixel_values"].float()
            assert ours.shape == theirs.shape
            worst = max(worst, float((ours - theirs).abs().max() / theirs.abs().max()))
    return worst


def verdict_on(processor):
    """Read the processor from its files, and export it again. Both must give its values."""
    with TemporaryDirectory() as source, TemporaryDirectory() as export:
        processor.save_pretrained(source)
        try:
            images = read_processor(source, {})
        except FormatError as cause:
            return REFUSED, str(cause).removeprefix(f"{source}: ")
        write_processor(Path(export), images)
        exported = AutoImageProcessor.from_pretrained(export, backend="pil")
        if (worst := gap(images, processor, exported)) > 1e-5:
            return DIFFERS, f"by {worst:.2g}"
        return BY_ITSELF if images.processor else BY_KEYS, ""


def variants(kind):
    yield "", kind()
    usual = (
        IMAGE_PROCESSOR_MAPPING_NAMES.get(k, {})
        for k in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
    )
    is_for_classifiers = any(kind.__name__ in names.values() for names in usual)
    for key, value in kind().to_dict().items() if is_for_classifiers else ():
        if isinstance(value, bool):
            try:
                yield f"{key}={not value}", kind(**{key: not value})
            except (ValueError, TypeError):
                continue


def main(names):
    torch.set_num_threads(1)
    hf.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", FrostlineWarning)
    defaults, switched = defaultdict(list), Counter()
    for name in names or classes():
        try:
            tried = list(variants(getattr(hf, f"{name}Pil", None) or getattr(hf, name)))
        except Exception:
            defaults[UNLOADED].append(name)
            continue
        for change, processor in tried:
            try:
                verdict, detail = verdict_on(processor)
            except Exception as cause:
                verdict, detail = DIFFERS, repr(cause)
            if change:
                switched[verdict] += 1
            else:
                defaults[verdict].append(name)
            print(f"{name}({change}) {verdict}. {detail}", flush=True)
    for verdict, found in defaults.items():
        print(f"{len(found):4} classes, {switched[verdict]:4} changed switches: {verdict}")
    return bool(defaults[DIFFERS] or switched[DIFFERS])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

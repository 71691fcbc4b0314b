"""`timm:NAME`: a pretrained image model with its preprocessing, and a new head."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from frostline.data.transforms.images import ImagePreprocessor
from frostline.errors import FormatError, extra, nearest, warn
from frostline.sources.base import Model, ModelSource, reset_head


class TimmSource(ModelSource):
    def load(
        self, labels: Sequence[str] | None, pretrained: bool, arguments: Mapping[str, Any]
    ) -> Model:
        try:
            timm = extra("timm", "timm", self.name)
        except RuntimeError as cause:
            raise FormatError(
                f"timm cannot be imported: {cause}. It needs a torchvision that was built for this "
                "PyTorch: install the two together, both for CPU or both for CUDA."
            ) from cause
        name = self.name.removeprefix("timm:").removeprefix("timm/")
        if ":" not in name and not timm.is_model(name):
            raise FormatError(f"timm has no {name}. Nearest: {nearest(name, timm.list_models())}.")
        sized = {"num_classes": len(labels)} if labels else {}
        given = {**sized, **arguments}
        if self.revision and ":" in name:
            name = f"{name.partition('@')[0]}@{self.revision}"
        elif self.revision and pretrained:
            repository = (timm.get_pretrained_cfg(name).hf_hub_id or "").partition("@")[0]
            overlay = {"hf_hub_id": f"{repository}@{self.revision}"}
            given["pretrained_cfg_overlay"] = given.get("pretrained_cfg_overlay", {}) | overlay
        module = timm.create_model(name, pretrained=pretrained, **given)
        last = module.get_classifier()
        parts = last if isinstance(last, tuple) else (last,)
        head = [n for n, inner in module.named_modules() if any(inner is part for part in parts)]
        config, built = module.pretrained_cfg, dict(arguments)
        if labels and len(labels) == config.get("num_classes"):
            reset_head(module, head, labels, config.get("label_names"))

        def save(folder: Path, images: ImagePreprocessor | None) -> None:
            if images and images.bgr:
                warn("timm cannot record bgr. Put blue first yourself, before you normalise.")
            if images:
                module.pretrained_cfg = {k: v for k, v in config.items() if "test_" not in k} | {
                    "input_size": (images.channels, *images.size),
                    "crop_pct": images.crop,
                    "crop_mode": "squash" if images.stretch else "center",
                    **{key: getattr(images, key) for key in ("interpolation", "mean", "std")},
                }
            names = {"label_names": list(labels)} if labels else {}
            timm.models.save_for_hf(
                module, folder, names, model_args=built or None, safe_serialization=True
            )

        def resize(size: tuple[int, int]) -> None:
            module.set_input_size(img_size=size)
            built["img_size"] = size

        return Model(
            module=module,
            read_images=partial(timm_preprocessor, module),
            resize=resize if hasattr(module, "set_input_size") else None,
            head=head,
            is_pretrained=pretrained,
            is_published=pretrained,
            revision=_commit(config) if pretrained else None,
            save=save,
        )


def _commit(config: Mapping[str, Any]) -> str | None:
    """Return the commit that timm has just fetched, if its weights are from the hub."""
    if config.get("file") or not config.get("hf_hub_id"):
        return None
    repository, _, revision = config["hf_hub_id"].partition("@")
    cached = extra("huggingface_hub", "timm", repository).try_to_load_from_cache
    files = ("model.safetensors", "pytorch_model.bin")
    found = (cached(repository, file, revision=revision or None) for file in files)
    return next((Path(path).parent.name for path in found if isinstance(path, str)), None)


def timm_preprocessor(module: nn.Module, given: Mapping[str, Any]) -> ImagePreprocessor | None:
    """Return the preprocessing that a module from timm carries, however it was built."""
    config: Any = getattr(module, "pretrained_cfg", None)
    if not isinstance(config, Mapping) or "input_size" not in config:
        return None
    crop, mode = config.get("crop_pct") or 0.875, config.get("crop_mode")
    if (crop > 1 or mode == "border") and "crop" not in given:
        raise FormatError(
            f'this model has crop_pct = {crop} and crop_mode = "{mode}", which put a border around '
            "a picture. That is not supported. Set data.crop = 1, to cut out the centre instead."
        )
    channels, *size = config["input_size"]
    built = getattr(getattr(module, "patch_embed", None), "img_size", None)
    return ImagePreprocessor(
        size=tuple(built or size),
        channels=channels,
        crop=min(1.0, crop),
        stretch=mode == "squash",
        round_centre=True,
        interpolation=config.get("interpolation", "bilinear"),
        mean=tuple(config.get("mean", (0.0,))),
        std=tuple(config.get("std", (1.0,))),
    )

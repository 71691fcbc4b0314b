"""Darknet's commands that test and score. Scripts read its lines, so these keep their form."""

import json
import math
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from frostline.cli.inference import as_json, draw, engine_for, score
from frostline.cli.output import Output, note
from frostline.codecs.error_list import ErrorList
from frostline.codecs.files import replacing
from frostline.data.datasets.image_list import find
from frostline.engine.devices import choose_device
from frostline.errors import FormatError
from frostline.run.evaluation import predict
from frostline.sources.darknet.opening import require_kind
from frostline.sources.darknet.source import trained_task, valid_batches
from frostline.sources.darknet.tasks import Classifier, Detector
from frostline.sources.experiment import Inference
from frostline.tasks.base import Label
from frostline.tasks.detection import MapSettings

_PICTURE = Path("predictions.jpg")


@dataclass(frozen=True)
class _Frame:
    image: Path
    target: Any
    """For a detector, this ends with the image's shape."""
    found: list[Label]


class InferenceSession:
    def __init__(
        self, kind: str, data: Path, cfg: Path, weights: Path | None, device: str, as_json: bool
    ) -> None:
        choose_device(device)
        self._task, self._device = trained_task(cfg, weights), device
        require_kind(self._task.network, kind)
        self._files, self._as_json = self._task.data_file(data), as_json
        self._errors = ErrorList()

    def keep_proportions(self) -> None:
        assert isinstance(self._task, Detector)
        self._task.letter_box = True

    def test(self, image: Path | None, thresh: float, with_boxes: bool, out: Path | None) -> None:
        frames: list[_Frame] = []
        for frame in self._frames(image, thresh):
            for one in sorted(frame.found, key=lambda one: tuple(one.box or ())):
                where = "\t(left_x: {:4.0f}   top_y: {:4.0f}   width: {:4.0f}   height: {:4.0f})"
                box = where.format(*one.box) if with_boxes and one.box else ""
                self._print(f"{one.name}: {100 * (one.score or 0):.0f}%{box}")
            if _PICTURE.resolve() != frame.image.resolve():
                draw(frame.image, frame.found, _PICTURE)
                if not frames:
                    note(f"The latest picture, with its boxes, is {_PICTURE}.")
            frames.append(frame)
        if out:
            with replacing(out) as unfinished:
                entries = [
                    _as_darknet_json(number, frame) for number, frame in enumerate(frames, 1)
                ]
                unfinished.write_text(json.dumps(entries, indent=1))
        self._finish(frames)

    def predict(self, image: Path | None, top: int | None) -> None:
        frames = []
        for frame in self._frames(image, -math.inf):
            del frame.found[top or self._files.top :]
            for one in frame.found:
                self._print(f"{one.name}: {one.score:f}")
            frames.append(frame)
        self._finish(frames)

    def mean_ap(self, settings: MapSettings) -> None:
        assert isinstance(self._task, Detector)
        self._task.settings = settings
        facts = self._scores()
        mean, key = facts[settings.name], settings.name.removeprefix("m")
        lines = [
            f"class_id = {kind}, name = {one['name']}, ap = {100 * one[key]:.2f}%"
            for kind, one in enumerate(facts["classes"])
        ]
        lines += [
            f"\n for conf_thresh = {settings.thresh:.2f}, precision = {facts['precision']:.2f}, "
            f"recall = {facts['recall']:.2f}, F1-score = {facts['f1']:.2f}",
            f" mean average precision (mAP@{settings.iou_thresh:.2f}) = {mean:f}, "
            f"or {100 * mean:.2f} %",
        ]
        Output("\n".join(lines), facts).show(self._as_json)

    def valid(self, top: int | None) -> None:
        assert isinstance(self._task, Classifier)
        top = self._task.top = top or self._files.top
        facts = self._scores()
        text = f"{facts['images'] - 1}: top 1: {facts['top1']:f}, top {top}: {facts[f'top{top}']:f}"
        Output(text, facts).show(self._as_json)

    def _scores(self) -> dict[str, Any]:
        task = self._task
        inference = Inference(task.network, task, valid_batches(task, self._files))
        return score(inference, self._device, fast=True)[1]

    def _frames(self, image: Path | None, thresh: float) -> Iterator[_Frame]:
        """Yield each image's predictions. One that cannot be read does not stop the later ones."""
        task = self._task
        task.classes = task.class_names(self._files)
        engine = engine_for(Inference(task.network, task, ()), self._device, fast=True)
        for entry in [str(image)] if image else _typed_paths():
            with self._errors.catching():
                path = (find(entry, self._files.path) or (entry, Path(entry)))[1]
                batch, started = task.for_files([path])[0](), time.perf_counter()
                (found,) = predict(task, batch, engine, thresh)
                seconds = time.perf_counter() - started
                self._print(f"{path}: Predicted in {1000 * seconds:f} milli-seconds.")
                yield _Frame(path, batch.targets[0], found)

    def _print(self, line: str) -> None:
        if not self._as_json:
            print(line, flush=True)

    def _finish(self, frames: list[_Frame]) -> None:
        self._errors.require_none()
        if not frames:
            raise FormatError("No image was given. Name one, or pipe in a list of paths.")
        if self._as_json:
            found = [as_json(one, frame.image) for frame in frames for one in frame.found]
            Output("", found).show(as_json=True)


def _typed_paths() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("Enter Image Path: ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if entry := line.removeprefix("\ufeff").strip():
            yield entry


def _as_darknet_json(number: int, frame: _Frame) -> dict[str, Any]:
    objects, (height, width, _) = [], frame.target[-1]
    for name, confidence, box, kind in frame.found:
        assert box is not None
        left, top, w, h = box[0] / width, box[1] / height, box[2] / width, box[3] / height
        place = {"center_x": left + w / 2, "center_y": top + h / 2, "width": w, "height": h}
        objects.append(
            {
                "class_id": kind,
                "name": name,
                "relative_coordinates": place,
                "confidence": confidence,
            }
        )
    return {"frame_id": number, "filename": str(frame.image), "objects": objects}

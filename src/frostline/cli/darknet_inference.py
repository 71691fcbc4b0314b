"""Darknet's commands that only look at images. Scripts read its lines, so these keep their form."""

import json
import math
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from frostline.cli import inference
from frostline.cli.findings import Finding, draw
from frostline.cli.output import Outcome, say
from frostline.codecs.files import replacing
from frostline.codecs.problems import Problems
from frostline.data.images import read_image
from frostline.data.listing import find
from frostline.errors import FormatError
from frostline.formats.darknet.classifier import Classifier
from frostline.formats.darknet.detector import Detector
from frostline.formats.darknet.scoring import Scoring
from frostline.formats.darknet.tasks import require_kind

_PICTURE = Path("predictions.jpg")


@dataclass(frozen=True)
class _Sight:
    image: Path
    size: tuple[int, int]
    found: list[Finding]
    seconds: float


class Session:
    def __init__(
        self, kind: str, data: Path, cfg: Path, weights: Path | None, device: str, as_json: bool
    ) -> None:
        self._task, self._engine = inference.open_task(cfg, weights, device, fast=True)
        require_kind(self._task.network, kind)
        self._files, self._as_json = self._task.files(data), as_json
        self._problems = Problems()

    def keep_proportions(self) -> None:
        assert isinstance(self._task, Detector)
        self._task.letter_box = True

    def test(self, image: Path | None, thresh: float, with_boxes: bool, out: Path | None) -> None:
        sights: list[_Sight] = []
        for sight in self._sights(image, thresh):
            self._print(f"{sight.image}: Predicted in {1000 * sight.seconds:f} milli-seconds.")
            for one in sorted(sight.found, key=lambda one: one.box or ()):
                where = "\t(left_x: {:4.0f}   top_y: {:4.0f}   width: {:4.0f}   height: {:4.0f})"
                box = where.format(*one.box) if with_boxes and one.box else ""
                self._print(f"{one.label}: {100 * one.score:.0f}%{box}")
            if _PICTURE.resolve() != sight.image.resolve():
                draw(sight.image, sight.found, _PICTURE)
                if not sights:
                    say(f"The latest picture, with its boxes, is {_PICTURE}.")
            sights.append(sight)
        if out:
            with replacing(out) as unfinished:
                frames = [_frame(number, sight) for number, sight in enumerate(sights, 1)]
                unfinished.write_text(json.dumps(frames, indent=1))
        self._finish(sights)

    def predict(self, image: Path | None, top: int | None) -> None:
        sights = []
        for sight in self._sights(image, -math.inf):
            del sight.found[top or self._files.top :]
            self._print(f"{sight.image}: Predicted in {1000 * sight.seconds:f} milli-seconds.")
            for one in sight.found:
                self._print(f"{one.label}: {one.score:f}")
            sights.append(sight)
        self._finish(sights)

    def mean_ap(self, scoring: Scoring, thresh: float) -> None:
        assert isinstance(self._task, Detector)
        facts = inference.precision(self._task, self._engine, self._files, scoring, thresh).data
        mean, key = facts[scoring.name], scoring.name.removeprefix("m")
        lines = [
            f"class_id = {kind}, name = {one['name']}, ap = {100 * one[key]:.2f}%"
            for kind, one in enumerate(facts["classes"])
        ]
        lines += [
            f"\n for conf_thresh = {thresh:.2f}, precision = {facts['precision']:.2f}, "
            f"recall = {facts['recall']:.2f}, F1-score = {facts['f1']:.2f}",
            f" mean average precision (mAP@{scoring.iou_thresh:.2f}) = {mean:f}, "
            f"or {100 * mean:.2f} %",
        ]
        Outcome("\n".join(lines), facts).show(self._as_json)

    def valid(self, top: int | None) -> None:
        assert isinstance(self._task, Classifier)
        top = top or self._files.top
        facts = inference.accuracy(self._task, self._engine, self._files, top).data
        text = f"{facts['images'] - 1}: top 1: {facts['top1']:f}, top {top}: {facts[f'top{top}']:f}"
        Outcome(text, facts).show(self._as_json)

    def _sights(self, image: Path | None, thresh: float) -> Iterator[_Sight]:
        """An image that cannot be read does not keep the later ones from being looked at."""
        names = self._task.names(self._files) or inference.numbered(self._task)
        for entry in [str(image)] if image else _typed_paths():
            with self._problems.noting():
                path = (find(entry, self._files.options.path) or (entry, Path(entry)))[1]
                pixels, started = read_image(path, self._task.network.channels), time.perf_counter()
                found = inference.look(self._task, self._engine, pixels, names, thresh)
                size = pixels.shape[1], pixels.shape[0]
                yield _Sight(path, size, found, time.perf_counter() - started)

    def _print(self, line: str) -> None:
        if not self._as_json:
            print(line, flush=True)

    def _finish(self, sights: list[_Sight]) -> None:
        self._problems.require_none()
        if not sights:
            raise FormatError("No image was given. Name one, or pipe in a list of paths.")
        if self._as_json:
            Outcome("", [one.facts(s.image) for s in sights for one in s.found]).show(as_json=True)


def _typed_paths() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("Enter Image Path: ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if entry := line.removeprefix("\ufeff").strip():
            yield entry


def _frame(number: int, sight: _Sight) -> dict[str, Any]:
    objects, (width, height) = [], sight.size
    for kind, name, score, box in sight.found:
        assert box is not None
        left, top, w, h = box[0] / width, box[1] / height, box[2] / width, box[3] / height
        place = {"center_x": left + w / 2, "center_y": top + h / 2, "width": w, "height": h}
        objects.append(
            {"class_id": kind, "name": name, "relative_coordinates": place, "confidence": score}
        )
    return {"frame_id": number, "filename": str(sight.image), "objects": objects}

"""Write a run's metrics as TensorBoard events.

They mirror `metrics.jsonl`. A resumed run writes them afresh from that file, so that updates which
a kill took back are gone, and none is lost or there twice.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from frostline.codecs.files import writing
from frostline.errors import extra
from frostline.run.saved_run import METRICS, read_lines

EVENTS = "tensorboard"
_SUFFIX = ".frostline"
_TAGS = {
    "loss": "train/loss",
    "rate": "train/rate",
    "dropblock": "train/dropblock",
    "loss_scale": "train/loss_scale",
    "seconds": "time/update",
    "waiting": "time/waiting",
}
_SECONDS_BETWEEN_FLUSHES = 10


def require_tensorboard() -> None:
    extra("tensorboard", "tensorboard", "TensorBoard logging")


class TensorBoardWriter:
    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._path = folder / EVENTS
        with writing(self._path):
            for old in self._path.glob(f"events.out.tfevents.*{_SUFFIX}"):
                old.unlink()
            self._writer = SummaryWriter(
                str(self._path),
                purge_step=0,  # TensorBoard may have read the old file already.
                flush_secs=_SECONDS_BETWEEN_FLUSHES,
                filename_suffix=_SUFFIX,
            )
        for line in read_lines(folder / METRICS):
            self.log(line)

    def log(self, line: Mapping[str, Any]) -> None:
        phase = f"/{line['phase']}" if "phase" in line else ""
        values = {tag + phase: line[key] for key, tag in _TAGS.items() if key in line}
        values |= {f"validation/{name}": score for name, score in line.get("scores", {}).items()}
        with writing(self._path):
            for tag, value in values.items():
                self._writer.add_scalar(tag, value, line["step"])

    def close(self) -> None:
        with writing(self._path):
            self._writer.close()

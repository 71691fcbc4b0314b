"""Write a run's metrics as TensorBoard events.

They mirror `metrics.jsonl`. A resumed run writes them afresh from that file, so that updates which
a kill took back are gone, and none is lost or there twice.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from frostline.errors import extra
from frostline.run.job import Result
from frostline.run.observers import CurveObserver
from frostline.run.saved_run import METRICS, read_lines

EVENTS = "tensorboard"
_SUFFIX = ".frostline"
_SECONDS_BETWEEN_FLUSHES = 10


def require_tensorboard() -> None:
    extra("tensorboard", "tensorboard", "TensorBoard logging")


class TensorBoardObserver(CurveObserver):
    def on_start(self, settings: Mapping[str, Any]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        folder = Path(settings["out"])
        for old in (folder / EVENTS).glob(f"events.out.tfevents.*{_SUFFIX}"):
            old.unlink()
        self._writer = SummaryWriter(
            str(folder / EVENTS),
            purge_step=0,  # TensorBoard may have read the old file already.
            flush_secs=_SECONDS_BETWEEN_FLUSHES,
            filename_suffix=_SUFFIX,
        )
        for line in read_lines(folder / METRICS):
            self.on_update(line["step"], line)
            self.on_validation(line["step"], line.get("scores", {}))

    def on_end(self, result: Result) -> None:
        self._writer.close()

    def on_failure(self, error: BaseException) -> None:
        self._writer.close()

    def _write(self, step: int, values: Mapping[str, float]) -> None:
        for tag, value in values.items():
            self._writer.add_scalar(tag, value, step)

"""Tell the folder of a callback's ledger, which has no weights, from that of any other run."""

from pathlib import Path

from frostline.errors import FormatError
from frostline.run.report.run_data import RunData


def require_weights(*paths: Path | None) -> None:
    """Refuse a callback's ledger where a command needs a model or its weights."""
    for path in filter(None, paths):
        if trainer := RunData(path).record.get("trainer"):
            raise FormatError(
                f"{path}: holds only the ledger of a run under the Trainer of {trainer}, which "
                "saves the weights itself. Give one of its checkpoints, or the model that it saved."
            )

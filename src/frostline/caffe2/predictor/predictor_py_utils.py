"""Look up the parts of what `predictor_exporter.load_from_db` returns."""

from typing import Any


def GetNet(meta_net_def: Any, key: str) -> Any:
    """Return the `NetDef` that is stored under this key, or None."""
    return next((entry.value for entry in meta_net_def.nets if entry.key == key), None)


def GetBlobs(meta_net_def: Any, key: str) -> list[str]:
    return next((list(entry.value) for entry in meta_net_def.blobs if entry.key == key), [])

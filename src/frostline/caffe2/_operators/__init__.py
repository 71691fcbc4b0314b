"""The supported operators. Importing this package puts all of them in `registry.OPERATORS`."""

from frostline.caffe2._operators import (
    arithmetic,
    fills,
    layers,
    logs,
    losses,
    readers,
    saving,
    stateful,
)

__all__ = ["arithmetic", "fills", "layers", "logs", "losses", "readers", "saving", "stateful"]

"""`ema_alpha`: a moving average of the convolutions, over the second half of the schedule."""

from collections.abc import Iterator

from frostline.errors import warn
from frostline.formats.darknet.network import Network
from frostline.plan.rules import Rule
from frostline.plan.selectors import select
from frostline.plan.updating import EMA


def averaging(network: Network) -> Iterator[Rule]:
    net, kinds = network.net, [(s.name, s.flag("batch_normalize")) for s in network.sections]
    decay = net.number("ema_alpha", 0, least=0, most=1)
    if not decay or "convolutional" not in dict(kinds):
        return
    chosen = select("*.conv")
    if ("convolutional", True) in kinds:
        chosen |= "*.norm"
        for index in (index for index, kind in enumerate(kinds) if kind == ("connected", True)):
            chosen &= ~select(str(index))
    warn(f"{net.where('ema_alpha')} gives an average beside the weights, and never replaces them.")
    yield EMA(chosen, decay=decay, since=net.integer("max_batches", 0) // 2)

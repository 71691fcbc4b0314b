"""`ema_alpha`: a moving average of the convolutions, which replaces them shortly before the end."""

from collections.abc import Iterator

from frostline.errors import warn
from frostline.formats.darknet.network import Network
from frostline.plan.rules import Rule
from frostline.plan.selectors import select
from frostline.plan.updating import EMA

_UPDATES_AFTERWARDS = 1000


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
    length = net.integer("max_batches", 0)
    since, until = length // 2, length - _UPDATES_AFTERWARDS
    if until <= since:
        warn(
            f"{net.where('ema_alpha')} never replaces the weights, as that takes max_batches above "
            f"{2 * _UPDATES_AFTERWARDS}. The average is only saved beside them."
        )
    yield EMA(chosen, decay=decay, since=since, until=until if until > since else None)

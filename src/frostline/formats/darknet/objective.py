"""The loss of a .cfg: which values it needs from the network, and what it does with them."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from frostline.errors import FormatError
from frostline.formats.darknet.network import INPUT, Network
from frostline.nn.layers import Softmax
from frostline.tasks import heads
from frostline.tasks.classes import Term

_Part = tuple[heads.GivesDelta[Any], int, bool]
"""What gives a delta, the layer whose input gets it, and whether it goes back from there."""


class Objective:
    """Call it with the network's values for `outputs`, and a `Truth` or a classifier's targets."""

    def __init__(self, network: Network) -> None:
        parts = list(_heads(network) if network.head_names else _terms(network))
        if not any(goes_back for _, _, goes_back in parts):
            raise FormatError(
                f"{network.path}: has no loss to train by. End it with [softmax], [cost], [yolo] "
                "or [region], without noloss or onlyforward."
            )
        self._parts = parts
        self.outputs = tuple(str(layer - 1) if layer else INPUT for _, layer, _ in parts)

    def __call__(self, outputs: Tensor | tuple[Tensor, ...], truth: Any) -> Tensor:
        given = zip(as_tuple(outputs), self._parts, strict=True)
        raws = [raw if goes_back else raw.detach() for raw, (_, _, goes_back) in given]
        return heads.loss([part for part, _, _ in self._parts], raws, truth)


def as_tuple(outputs: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)


def _heads(network: Network) -> Iterator[_Part]:
    for name, head in zip(network.head_names, network.heads, strict=True):
        yield head, int(name), not network.sections[int(name)].flag("onlyforward")


def _terms(network: Network) -> Iterator[_Part]:
    sections, modules = network.sections, list(network.children())
    for index, (section, module) in enumerate(zip(sections, modules, strict=True)):
        for source in network.sources(index):
            pair = sections[source].name, section.name
            if pair[0] in ("softmax", "cost") and pair != ("softmax", "cost"):
                raise section.error(
                    None,
                    f"reads the [{pair[0]}] on line {sections[source].line}, which cannot be "
                    "trained. Only a [cost] may follow a [softmax], and nothing a [cost].",
                )
        is_open = not section.flag("onlyforward")
        if isinstance(module, Softmax):
            has_loss = not section.flag("noloss")
            yield Term(module, has_loss, "log" if has_loss else "none"), index, is_open and has_loss
        elif section.name == "cost":
            section.word("type", "sse", ("sse",))
            scale, before = section.number("scale", 1), modules[index - 1]
            if isinstance(before, Softmax):
                is_open = is_open and not sections[index - 1].flag("onlyforward")
                yield Term(before, scale, "square"), index - 1, is_open
            else:
                yield Term(None, scale, "square"), index, is_open

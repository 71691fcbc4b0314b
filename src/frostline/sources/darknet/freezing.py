"""Turn Darknet's keys for freezing layers into rules that do what the keys' names promise."""

from collections.abc import Iterator

from frostline.codecs.cfg import Section
from frostline.errors import warn
from frostline.plan.dataflow import ancestors
from frostline.plan.forward_rules import StopGradient
from frostline.plan.rules import Freeze, Rule, with_origin
from frostline.plan.selectors import role, select
from frostline.sources.darknet.network import LOSSES, WITH_FILTERS, Network


def freezing(network: Network) -> Iterator[Rule]:
    yield from _gradient_cuts(network)
    first_kernel = next(
        (index for index, s in enumerate(network.sections) if s.name in WITH_FILTERS),
        len(network.sections),
    )
    for index, section in enumerate(network.sections):
        if stop := section.integer("stopbackward", 0):
            yield with_origin(
                Freeze(f"0..{index}", until=_until(stop)), _origin(section, "stopbackward")
            )
        if section.flag("train_only_bn") and index >= first_kernel:
            all_but_norms = select(f"0..{index}") & (role("weight") | role("bias"))
            yield with_origin(Freeze(all_but_norms), _origin(section, "train_only_bn"))
        for key, until in _layer_freezes(section, network.net):
            if network.has_parameters(index):
                yield with_origin(Freeze(str(index), until=until), _origin(section, key))
            else:
                warn(f"{section.where(key)} has no effect: this layer has nothing to update.")


def _until(value: int) -> int | None:
    """Return the step at which a key's freeze ends. The value 1 is a switch, and means never."""
    return None if value == 1 else value


def _layer_freezes(section: Section, net: Section) -> Iterator[tuple[str, int | None]]:
    """Yield the keys that freeze this layer alone, each with the step at which that ends."""
    if section.number("learning_rate", 1, least=0) == 0:
        yield "learning_rate", None
    if updates := section.integer("dont_update", 0):
        yield "dont_update", _until(updates)
    if times := section.integer("burnin_update", 0):
        if (first := times * net.integer("burn_in", 0)) > 1:
            yield "burnin_update", first - 1  # Darknet counts the first update as 1.
        else:
            warn(f"{section.where('burnin_update')} has no effect. Set burn_in in [net].")


def _gradient_cuts(network: Network) -> Iterator[Rule]:
    """Cut gradients at `onlyforward` and [crop], and freeze the layers that then get none."""
    sections = network.sections
    forward_only = [index for index, section in enumerate(sections) if section.flag("onlyforward")]
    crops = [i for i, s in enumerate(sections) if s.name == "crop" and network.sources(i)]
    cuts = {*forward_only, *crops}
    if not cuts:
        return
    # A loss layer's delta is not a gradient, so the `Objective` leaves that out itself.
    yield from (
        StopGradient(str(index)) for index in sorted(cuts) if sections[index].name not in LOSSES
    )
    losses = [index for index, section in enumerate(sections) if section.name in LOSSES]
    ends = losses or [int(name) for name in network.output_names]
    covered = ancestors(ends, lambda index: [] if index in cuts else network.sources(index))
    for cut in sorted(cuts):
        behind = ancestors([cut], lambda i: [s for s in network.sources(i) if s not in covered])
        covered.update(behind)
        if names := [str(index) for index in sorted(behind) if network.has_parameters(index)]:
            yield with_origin(Freeze(*names), _origin(sections[cut], "onlyforward"))


def _origin(section: Section, key: str) -> str:
    if key not in section.options:
        return f"[{section.name}] at {section.path.name}:{section.line}"
    return f"{key}={section.text(key)} at {section.path.name}:{section.options[key].line}"

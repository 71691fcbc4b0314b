"""Turn a .cfg's optimizer, learning rate and other keys into rules."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from frostline.codecs.cfg import Section
from frostline.errors import warn
from frostline.plan import schedules
from frostline.plan.optimizers import SGD
from frostline.plan.rules import Freeze, Optimize, Rule, with_origin
from frostline.plan.schedules import Schedule
from frostline.plan.selector_syntax import parse_flag
from frostline.plan.selectors import select
from frostline.plan.update_rules import EMA
from frostline.sources.darknet.freezing import freezing
from frostline.sources.darknet.network import Network

_UPDATES_AFTER_AVERAGING = 1000


@dataclass(frozen=True)
class RandomRate:
    """Gives `base * U(0, 1) ** power`, drawn from the seed and the step."""

    base: float
    power: float
    seed: int

    def __call__(self, step: int) -> float:
        return self.base * np.random.default_rng([self.seed, step]).random() ** self.power


def schedule(net: Section, seed: int = 0) -> Schedule:
    """Return the learning rate by Darknet's iteration counter, which is 1 in the first update."""
    base, power = net.number("learning_rate", 0.001, least=0), net.number("power", 4, least=0)

    def length(key: str, default: int) -> int:
        if value := net.integer(key, default):
            return value
        raise net.error("policy", f"needs {key} above 0. Set it in [net].")

    def steps() -> Schedule:
        starts, factors = net.integers("steps"), net.numbers("scales")
        if not starts or len(factors) < len(starts) or min(factors) < 0:
            raise net.error("policy", "needs steps=, and scales= with a factor for each. Add them.")
        return schedules.MultiStep(base, tuple(zip(starts, factors, strict=False)))

    policies: dict[str, Callable[[], Schedule]] = {
        "constant": lambda: schedules.Constant(base),
        "step": lambda: schedules.StepDecay(base, net.number("scale", 1, 0), length("step", 1)),
        "steps": steps,
        "exp": lambda: schedules.StepDecay(base, net.number("gamma", 1, least=0)),
        "poly": lambda: schedules.Poly(base, power, length("max_batches", 0)),
        "sigmoid": lambda: schedules.Sigmoid(base, net.number("gamma", 1), net.integer("step", 1)),
        "sgdr": lambda: schedules.Restarts(
            base,
            net.number("learning_rate_min", 0.00001, least=0),
            length("sgdr_cycle", net.integer("max_batches", 0)),
            net.integer("sgdr_mult", 2, least=1),
        ),
        "random": lambda: RandomRate(base, power, seed),
    }
    policy = policies[net.word("policy", "constant", policies)]()
    burn_in = net.integer("burn_in", 0)
    return schedules.WarmUp(base, burn_in, power, policy) if burn_in else policy


def rules(network: Network, freeze: Sequence[str] = (), seed: int = 0) -> list[Rule]:
    """Return the optimizer, then what the layers' keys ask for, then the selectors to freeze."""
    net, rate = network.net, schedule(network.net, seed)
    momentum, decay = net.number("momentum", 0.9, 0, 1), net.number("decay", 0.0001, least=0)

    def sgd(factor: float) -> SGD:
        return SGD(schedules.Adjusted(rate, factor, ahead=1), momentum, weight_decay=decay)

    found: list[Rule] = [Optimize("*", sgd(1))] if any(True for _ in network.parameters()) else []
    for index, section in enumerate(network.sections):
        factor = section.number("learning_rate", 1, least=0)
        if factor not in (0, 1) and network.has_parameters(index):
            found.append(Optimize(str(index), sgd(factor)))
    asked = (with_origin(Freeze(parse_flag(selector)), "--freeze") for selector in freeze)
    return [*found, *_averaging(network), *freezing(network), *asked]


def _averaging(network: Network) -> Iterator[Rule]:
    """Read `ema_alpha`: a moving average that replaces the convolutions shortly before the end."""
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
    since, until = length // 2, length - _UPDATES_AFTER_AVERAGING
    if until <= since:
        warn(
            f"{net.where('ema_alpha')} never replaces the weights, as that takes max_batches above "
            f"{2 * _UPDATES_AFTER_AVERAGING}. The average is only saved beside them."
        )
    yield EMA(chosen, decay=decay, since=since, until=until if until > since else None)

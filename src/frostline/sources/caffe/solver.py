"""Read a solver file: its nets, its learning rate schedule and its optimizer."""

import math
from pathlib import Path
from typing import NamedTuple

from frostline.codecs.prototxt import Block
from frostline.plan import optimizers, schedules
from frostline.plan.custom_optimizers import CaffeAdam
from frostline.plan.optimizers import Optimizer
from frostline.plan.schedules import Schedule
from frostline.sources.caffe.files import State, below_one, find, read_file, upgraded
from frostline.sources.caffe.python_layers import PythonLayers

_TRAIN_NETS = ("net", "net_param", "train_net", "train_net_param")
_MOST_TESTS = 64
_POLICIES = ("fixed", "step", "exp", "inv", "multistep", "poly", "sigmoid")
_METHODS = ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam")


class NetAndState(NamedTuple):
    """Pairs a net with the state to build it in."""

    net: Block
    state: State
    python_layers: PythonLayers


class Solver:
    def __init__(self, settings: Block, python_layers: PythonLayers) -> None:
        self.settings = settings
        given = [name for name in _TRAIN_NETS if name in settings]
        if len(given) != 1:
            raise settings.error(
                given[-1] if given else None,
                f"a solver names one net to train, and this has {' and '.join(given) or 'none'}. "
                'Give one, as in net: "train_val.prototxt".',
            )
        self._files: dict[Path, Block] = {}
        (net,) = self._nets(given[0])
        self.train = NetAndState(
            net, State("TRAIN").overlaid(net["state"], settings["train_state"]), python_layers
        )
        passes, states = settings["test_iter"], settings["test_state"]
        if max(len(passes), len(settings["test_net"])) > _MOST_TESTS:
            raise settings.error("test_iter", f"more than {_MOST_TESTS} test nets. Keep fewer.")
        nets = [*self._nets("test_net_param"), *self._nets("test_net")]
        if given[0].startswith("net"):
            nets += [net] * (len(passes) - len(nets))
        if len(passes) != len(nets) or len(states) not in (0, len(nets)) or min([0, *passes]) < 0:
            raise settings.error(
                "test_iter",
                f"there are {len(nets)} test nets, {len(passes)} test_iter and {len(states)} "
                "test_state. Give each test net a test_iter from 0, and all or none a test_state.",
            )
        self.tests = [
            NetAndState(
                net, State("TEST").overlaid(net["state"], *states[index : index + 1]), python_layers
            )
            for index, net in enumerate(nets)
        ]

    def stated(self, phase: str) -> NetAndState:
        if phase == "TRAIN":
            return self.train
        state = State(phase).overlaid(self.train.net["state"])
        return self.tests[0] if self.tests else self.train._replace(state=state)

    def extent(self) -> tuple[int, int]:
        """Return the count of updates, and the count of forward passes in each."""
        return self.settings.at_least("max_iter", 1), self.settings.at_least("iter_size", 1)

    def weights(self) -> list[Path]:
        entries = (part.strip() for entry in self.settings["weights"] for part in entry.split(","))
        return [find(self.settings, "weights", ".caffemodel", entry) for entry in entries]

    def _nets(self, name: str) -> list[Block]:
        found = []
        for value in self.settings.values.get(name, ()):
            if isinstance(value, Block):
                found.append(upgraded(value))
                continue
            path = find(self.settings, name, "net", value)
            if path not in self._files:
                self._files[path] = read_file(path)
            if self._files[path].kind != "Net":
                raise self.settings.error(name, f"{path} is a solver. Name a net here.")
            found.append(self._files[path])
        return found


def schedule(settings: Block) -> Schedule:
    base, gamma, power = settings.at_least("base_lr", 0), settings["gamma"], settings["power"]
    if "base_lr" not in settings:
        raise settings.error(None, "base_lr is missing, so nothing would be learnt. Set it.")
    policy, length = settings.word("lr_policy", _POLICIES), settings["max_iter"]
    if policy in ("step", "exp", "inv", "multistep"):
        settings.at_least("gamma", 0)
    rate: Schedule
    if policy in ("step", "exp"):
        every = 1 if policy == "exp" else settings.at_least("stepsize", 1)
        rate = schedules.StepDecay(base, gamma, every)
    elif policy == "inv":
        rate = schedules.Inverse(base, gamma, power)
    elif policy == "poly":
        rate = schedules.Poly(base, settings.at_least("power", 0), settings.at_least("max_iter", 1))
    elif policy == "sigmoid":
        rate = schedules.Sigmoid(base, -gamma, settings["stepsize"])
    elif policy == "multistep":
        starts = [-1]  # Caffe takes at most one step an iteration, in the order written.
        for start in settings["stepvalue"]:
            starts.append(max(start, starts[-1] + 1))
        rate = schedules.MultiStep(base, tuple((start, gamma) for start in starts[1:]))
    else:
        rate = schedules.Constant(base)
    try:
        last = rate(max(0, length - 1))
    except OverflowError:
        last = math.inf
    if not math.isfinite(last):
        raise settings.error("gamma", "the rate grows without bound. Check gamma and power.")
    return rate


def optimizer(settings: Block, decay_mult: float = 1.0) -> Optimizer:
    """Return the solver's optimizer, which decays every parameter that it is given."""
    method, momentum = _method(settings), below_one(settings, "momentum")
    rate, delta = schedule(settings), settings.at_least("delta", 0)
    if momentum and method in ("AdaGrad", "RMSProp"):
        raise settings.error("momentum", f"{method} has no momentum. Remove it, or set it to 0.")
    decay = settings.at_least("weight_decay", 0) * decay_mult
    is_l1 = settings.word("regularization_type", ("L2", "L1")) == "L1"
    penalty = {"l1": decay, "l1_on": "*"} if is_l1 else {"weight_decay": decay, "decay_on": "*"}
    if method == "AdaGrad":
        return optimizers.AdaGrad(rate, eps=delta, **penalty)
    if method == "RMSProp":
        return optimizers.RMSProp(rate, below_one(settings, "rms_decay"), delta, **penalty)
    if method == "AdaDelta":
        return optimizers.AdaDelta(rate, momentum, delta, **penalty)
    if method == "Adam":
        betas = {"beta1": momentum, "beta2": below_one(settings, "momentum2")}
        return optimizers.Torch(CaffeAdam, rate, **betas, epsilon=delta, **penalty)
    nesterov = method == "Nesterov" and momentum > 0
    return optimizers.SGD(rate, momentum, nesterov=nesterov, rate_inside=True, **penalty)


def _method(settings: Block) -> str:
    if "solver_type" not in settings:
        return settings.word("type", _METHODS)
    if "type" in settings:
        raise settings.error("solver_type", "type and solver_type are both given. Keep type.")
    return settings.word("solver_type", _METHODS)

"""Two processes, each with a stand-in. They are forked, which autograd allows only before its
first use, so this file comes first in the alphabet."""

import multiprocessing
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import frostline as fl
from tests.parallel import ranks
from tests.support import TRAIN_ALL, assert_near, batches, net


def waits_and_weights(device, counting, float64, has_buffer):
    """Return the waits in an update of an `Engine` and of `fit`, and what `fit` has trained."""
    marks, models = [], [net(), net()]
    for model in models if has_buffer else ():
        model.register_buffer("table", torch.ones(2))

    def loss(outputs, y):
        marks.append(used.waits())
        return F.cross_entropy(outputs, y)

    with counting(float64) as used:
        engine = fl.Engine(models[0], [TRAIN_ALL], device=device)
        for x, y in batches(3):
            engine.backward(loss(engine(x), y.to(device, non_blocking=True)))
            engine.step()
        fl.fit(models[1], [TRAIN_ALL], batches(6), loss, epochs=1, device=device, progress=False)
    weights = [tensor.flatten().float().cpu() for tensor in models[1].state_dict().values()]
    return (marks[2] - marks[1], marks[5] - marks[4]), torch.cat(weights)


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_two_ranks_train_as_on_the_cpu_and_seldom_wait(device, emulator, counting, monkeypatch):
    def on_host(collective, tensor, *args, **kwargs):
        return collective(emulator._lower(tensor), *args, **kwargs)

    def work(rank):
        found = []
        for place, *how in [("cpu", True, False), *((device, *how) for how in wanted)]:
            torch.manual_seed(0)
            found.append(waits_and_weights(place, counting, *how))
        return found

    fl.Engine(net(), [TRAIN_ALL]), fl.fit  # These import what each rank would have to.
    wanted = {(True, False): (0, 2), (False, False): (1, 3), (True, True): (1, 3)}
    monkeypatch.setattr(ranks, "_CONTEXT", multiprocessing.get_context("fork"))
    monkeypatch.setattr(ranks, "forkserver", mock.Mock())
    for name in ("all_reduce", "broadcast"):
        monkeypatch.setattr(dist, name, partial(on_host, getattr(dist, name)))
    for (_, on_cpu), *found in ranks.results(2, work):
        assert [waits for waits, _ in found] == list(wanted.values())
        for _, weights in found:
            assert_near(weights[-len(on_cpu) :], on_cpu, 1e-4)

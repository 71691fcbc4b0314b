from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

import frostline as fl
from frostline.integrations.enforcer import CallbackEnforcer
from frostline.proof.audit import replicas
from tests.parallel.ranks import results
from tests.support import SGD_ARGUMENTS, batches, net, state


def _story(rank, kind):
    torch.manual_seed(rank)
    model, found = net(), None
    model.stem.requires_grad_(False).eval()
    optimizer = torch.optim.SGD(model.parameters(), **SGD_ARGUMENTS)
    try:
        with nullcontext() if kind == "alone" and rank else fl.audit(model) as found:
            wrapped = DistributedDataParallel(model)
            for step, (x, y) in enumerate(batches(6)[rank::2]):
                model.stem.requires_grad_(kind == "thaw" and step > 0)
                optimizer.zero_grad()
                F.cross_entropy(wrapped(x), y).backward()
                optimizer.step()
            if kind == "raise" and rank:
                raise KeyError
    except KeyError:
        pass
    dist.barrier()
    return found and {(f.name, f.cause) for f in (*found.leaks.values(), *found.warnings)}


def _late_freeze(rank, enforced):
    """Until then, each rank moves its own statistics."""
    model = net()
    wrapped = DistributedDataParallel(model, find_unused_parameters=True)
    optimizer = torch.optim.SGD(model.parameters(), **SGD_ARGUMENTS)
    enforcer = CallbackEnforcer(model, [fl.Freeze("stem", since=1)], 0, is_replicated=True)
    with fl.assert_frozen(wrapped) as found:
        for step, (x, y) in enumerate(batches(6)[rank::2]):
            if enforced:
                enforcer.follow(step)
            elif step:
                model.stem.requires_grad_(False).eval()
            optimizer.zero_grad()
            F.cross_entropy(wrapped(x), y).backward()
            optimizer.step()
    enforcer.check(step + 1)
    return len(found.frozen), state(model.stem)


def _stories(rank):
    dist.init_process_group("gloo")
    told = {kind: _story(rank, kind) for kind in ("clean", "thaw", "raise")}
    for enforced in (False, True):
        torch.manual_seed(0)
        told[enforced] = _late_freeze(rank, enforced)
    replicas._SECONDS_TO_BEGIN = 0.1
    return told | {"alone": _story(rank, "alone")}


@pytest.fixture(scope="module")
def told():
    return results(2, _stories)


def test_a_clean_run_reports_nothing(told):
    assert [rank["clean"] for rank in told] == [set(), set()]


def test_a_thaw_that_ddp_does_not_know_of(told):
    want = {(f"stem.{n}.{key}", "replicas") for n in (0, 1) for key in ("weight", "bias")}
    assert [rank["thaw"] for rank in told] == [want, want]


def test_a_late_freeze_keeps_the_statistics_of_rank_0_by_hand_and_in_a_callback(told):
    assert told[0][False] == told[1][False] == told[0][True] == told[1][True]
    assert told[0][False][0] == 7


def test_nobody_waits_for_a_rank_that_raised_or_does_not_audit(told):
    assert [rank["raise"] for rank in told] == [{("the model", "not_compared")}, set()]
    assert [rank["alone"] for rank in told] == [set(), None]

"""Engines on several ranks, against each other and against plain PyTorch in one process."""

import copy
import os
import signal
import time
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import frostline as fl
from tests.parallel.ranks import on_ranks, results
from tests.support import (
    TRAIN_ALL,
    TwoHeads,
    batches,
    block,
    net,
    oracle_optimizer,
    state,
    train,
)


def everything(engine):
    kept = engine._updater.state().items()
    tensors = {f"{name}/{key}": t for name, parts in kept for key, t in parts.items()}
    tensors |= engine._updater.copies() | dict(engine.model.state_dict())
    return {name: t.to_dense().double().numpy().tobytes() for name, t in tensors.items()}


class Busy(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.drop = block(3, 6), fl.DropBlock(3, 0.2, ramp_steps=5)
        self.whole = fl.Residual(block(6, 6), survival=0.5)
        self.each = fl.Residual(block(6, 6), survival=0.2, per_sample=True)
        self.heads = nn.ModuleList(
            nn.Sequential(nn.BatchNorm2d(6), nn.Flatten(), nn.Dropout(), nn.Linear(384, 3))
            for _ in range(3)
        )
        self.register_buffer("last", torch.zeros(()))

    def forward(self, x, head):
        self.last = x.mean()
        return self.heads[head](self.each(self.whole(self.drop(self.stem(x)))))


def all_at_once(rank, last):
    torch.manual_seed(rank)
    rules = [
        fl.Optimize("*", fl.AdamW(0.01)),
        fl.Freeze("stem", since=2, until=5),
        fl.Freeze("heads.0.3", rows=[1]),
        fl.Phase("heads", "heads", fl.Optimize("heads", fl.SGD(0.01, momentum=0.9))),
        fl.EMA(),
        fl.Clip(norm=1),
    ]
    engine, seen = fl.Engine(Busy(), rules, seed=rank), []
    for step in range(14):
        if step in (7, 9):
            (engine.freeze if step == 7 else engine.unfreeze)("whole")
        calls = 0 if (step, rank) == (6, 1) else 1 + (step + rank) % 2
        with engine.phase("heads") if step % 4 == 3 else nullcontext():
            for call in range(calls):
                x, y = torch.randn(2, 3, 8, 8), torch.randint(3, (2,))
                loss = F.cross_entropy(engine(x, head=rank % 2), y)
                engine.backward(loss, last=last and call == calls - 1)
            if step != 11:
                engine.step()
        if step == 11:
            engine.step()
        seen.append(everything(engine))
    engine.check()
    return seen


@pytest.mark.parametrize(("world_size", "last"), [(2, False), (2, True), (3, True)])
def test_all_ranks_hold_the_same_bytes_after_every_update(world_size, last):
    first, *others = results(world_size, all_at_once, last)
    assert all(other == first for other in others)
    assert first[1]["stem.0.weight"] == first[4]["stem.0.weight"] != first[5]["stem.0.weight"]
    assert all(first[0][name] == first[-1][name] for name in first[0] if "heads.2" in name)
    assert first[0]["heads.1.3.weight"] != first[-1]["heads.1.3.weight"]


def unequal_shares(rank, last):
    engine = fl.Engine(TwoHeads().double(), [TRAIN_ALL, fl.Freeze("trunk", until=1)])
    for x, y in batches(3, size=6):
        part = slice(0, 4) if rank else slice(4, 6)
        loss = F.cross_entropy(engine(x[part].double())[rank], y[part])
        engine.backward(loss, weight=len(y[part]), last=last)
        engine.step()
    return engine.model.state_dict()


@pytest.mark.parametrize("last", [False, True])
def test_the_update_is_the_weighted_mean_and_statistics_are_averaged(last):
    model = TwoHeads().double()
    optimizer = oracle_optimizer(model)
    for step, (x, y) in enumerate(batches(3, size=6)):
        model.trunk.requires_grad_(step > 0).train(step > 0)
        twins = [copy.deepcopy(model) for _ in range(2)]
        for twin, head, part in zip(twins, (0, 1), (slice(4, 6), slice(0, 4)), strict=True):
            twin.zero_grad()
            output = twin(x[part].double())[head]
            (F.cross_entropy(output, y[part], reduction="sum") / 6).backward()
        for name, parameter in model.named_parameters():
            parts = [g for twin in twins if (g := twin.get_parameter(name).grad) is not None]
            parameter.grad = sum(parts) if parts else None
        optimizer.step()
        for name, buffer in model.named_buffers():
            users = twins if name.startswith("trunk") else [twins[int(name[4]) - 1]]
            buffer.copy_(sum(twin.get_buffer(name) for twin in users) / len(users))
    for got in results(2, unequal_shares, last):
        torch.testing.assert_close(got, model.state_dict(), rtol=1e-12, atol=1e-12)


def traffic(rank):
    def layer():
        return nn.Linear(64, 64, bias=False)

    model = nn.Sequential(layer(), fl.Residual(layer(), survival=0.5), layer(), layer())
    engine, seen = fl.Engine(model, [TRAIN_ALL, fl.Freeze("0"), fl.Freeze("2", until=4)]), []
    for step in range(8):
        with (
            mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as sums,
            mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as messages,
            mock.patch.object(dist, "broadcast", wraps=dist.broadcast) as copies,
        ):
            before, sent_by_then = model[1].branch.weight.clone(), []
            for call in range(3):
                engine.backward(engine(torch.randn(2, 64)).mean(), last=step % 2 and call == 2)
                sent_by_then.append(sums.call_count)
            engine.step()
        sizes = [
            sum(c.args[n].nbytes for c in m.call_args_list) for m, n in ((sums, 0), (messages, 1))
        ]
        ran = not model[1].branch.weight.equal(before)
        seen.append((ran, *sizes, sent_by_then, sums.call_count, copies.call_count))
    return seen


def test_only_gradients_are_sent_and_only_once_an_update():
    seen = results(2, traffic)[0]
    assert {ran for ran, *_ in seen} == {False, True}
    for step, (ran, summed, said, by_then, collectives, copies) in enumerate(seen):
        assert summed == 64 * 64 * 4 * (1 + ran + (step >= 4))
        assert (by_then, collectives, copies) == ([0, 0, step % 2], 1, 0)
        assert said < 500


def overlap(rank):
    model = nn.Sequential(*(nn.Linear(1500, 1500) for _ in range(3)))
    engine, sent = fl.Engine(model, [TRAIN_ALL]), []
    model[0].weight.register_hook(lambda _: sent.append(engine._communicator.bytes_sent))
    engine.backward(engine(torch.ones(1, 1500)).mean(), last=True)
    engine.step()
    return sent[0] / engine._communicator.bytes_sent


def test_buckets_leave_while_the_backward_pass_runs():
    assert results(2, overlap)[0] == pytest.approx(2 / 3)


class Awkward(nn.Module):
    """Gradients that the graph does not announce, that come twice, and that are sparse."""

    def __init__(self):
        super().__init__()
        self.words, self.shared = nn.Embedding(50, 4, sparse=True), nn.Linear(4, 4)
        self.hidden, self.out = nn.Linear(4, 4), nn.Conv2d(2, 2, 2)
        self.out.to(memory_format=torch.channels_last)

    def forward(self, x):
        x = checkpoint(self.shared, self.words(x), use_reentrant=True)
        x = self.shared(checkpoint(self.hidden, x, use_reentrant=True))
        return self.out(x.view(-1, 2, 2, 2)).square().mean()


def awkward(rank, world_size):
    engine = fl.Engine(Awkward().double(), [fl.Optimize("*", fl.SGD(0.1))])
    for step in range(3):
        for part in range(rank, 2, world_size):
            engine.backward(engine(torch.tensor([[step, 7 + part]])), last=True)
        engine.model.out.bias.grad.mul_(0.5)
        engine.step()
    return engine.model.state_dict()


def test_what_the_early_round_misses_is_sent_later():
    alone = awkward(0, 1)
    for got in results(2, awkward, 2):
        torch.testing.assert_close(got, alone, rtol=1e-12, atol=1e-12)


def overflow(rank):
    model = net()
    engine = fl.Engine(model, [TRAIN_ALL, fl.Autocast("float16"), fl.LossScale(8)])
    seen = [state(model)]
    for step, (x, y) in enumerate(batches(6)[rank::2]):
        loss = F.cross_entropy(engine(x), y)
        engine.backward(loss * (1e30 if (step, rank) == (1, 1) else 1), last=True)
        seen.append((engine.step(), engine.steps, engine.loss_scale, state(model)))
    return seen


def test_an_overflow_on_one_rank_stops_the_update_on_all():
    ours, theirs = results(2, overflow)
    assert ours == theirs
    assert [facts[:3] for facts in ours[1:]] == [(True, 1, 8), (False, 1, 4), (True, 2, 4)]
    assert ours[0] != ours[1][3] == ours[2][3] != ours[3][3]


def masks(rank, world_size):
    layers = nn.Conv2d(3, 6, 1), fl.DropBlock(3, 0.4, ramp_steps=10)
    model = nn.Sequential(*layers, fl.Residual(nn.Conv2d(6, 6, 1), survival=0.5, per_sample=True))
    engine, seen = fl.Engine(model, [TRAIN_ALL], seed=3), {}
    model[1].register_forward_hook(lambda m, x, y: seen.update({(step, part): (y == 0).tolist()}))
    for step in range(20):
        for part, (x, _) in list(enumerate(batches(4)))[rank::world_size]:  # noqa: B007
            engine.backward(engine(x + step / 10).square().mean())
        engine.step()
    return seen, model.state_dict()


@pytest.mark.parametrize("world_size", [2, 4])
def test_masks_and_results_do_not_depend_on_the_number_of_processes(world_size):
    seen, weights = masks(0, 1)
    shared = results(world_size, masks, world_size)
    assert {key: mask for theirs, _ in shared for key, mask in theirs.items()} == seen
    assert seen[19, 0] != seen[19, 1] != seen[0, 1]
    torch.testing.assert_close(shared[0][1], weights, rtol=0, atol=1e-5)


def bare_clock(rank):
    dist.init_process_group("gloo")
    fl.Clock().bind(layer := fl.DropBlock(2, 0.5))
    return layer(torch.ones(2, 1, 8, 8))


def test_a_clock_without_an_engine_follows_the_process_group():
    fl.Clock().bind(layer := fl.DropBlock(2, 0.5))
    assert (torch.cat(results(2, bare_clock)) == 0).equal(layer(torch.ones(4, 1, 8, 8)) == 0)


def disagree(rank, about):
    model, rules = net(), [TRAIN_ALL]
    if rank and about == "model":
        model.head = nn.Linear(6, 4)
    if rank and about in ("rule", "selector"):
        rules.append(fl.Freeze("body.0.bias" if about == "rule" else "bodice", since=1))
    if about == "schedule":
        rules.append(fl.Optimize("head", fl.SGD(lambda step: 0.1 + rank * step)))
    engine = fl.Engine(model, rules)
    train(engine, batches(1))
    before, ((x, y),) = state(model), batches(1)
    if rank and about == "manual":
        engine.freeze("neck")
    if rank and about == "calls":
        engine.load("nowhere")
    try:
        engine.backward(F.cross_entropy(engine(x), y), last=True)
        engine.step()
    finally:
        assert state(model)["head.weight"] == before["head.weight"]


@pytest.mark.parametrize(
    ("about", "words"),
    [
        ("model", "head.weight is [3, 6] of torch.float32 on cpu on rank 0, but is [4, 6]"),
        ("rule", "body.0.bias trains by SGD"),
        ("selector", "bodice"),
        ("manual", "but is frozen on rank 1. They also differ on neck.0.bias"),
        ("schedule", "head.weight trains by SGD(lr=<function>) at rate 0.1 on rank 0"),
        ("calls", "rank 0 is making an update while rank 1 is loading a checkpoint"),
    ],
)
def test_ranks_that_disagree_all_stop_and_say_about_what(about, words):
    for error in on_ranks(2, disagree, about):
        assert isinstance(error, fl.FrostlineError)
        assert words in str(error)


def vanish(rank, how, noticed):
    engine = fl.Engine(net(), [TRAIN_ALL])
    train(engine, batches(1))
    if not rank:
        try:
            train(engine, batches(1))
        finally:
            noticed.touch()
    elif how == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
    while not noticed.exists():
        time.sleep(0.01)


@pytest.mark.parametrize(("how", "timeout"), [("dies", 600), ("hangs", 2)])
def test_a_rank_that_is_gone_ends_the_others(tmp_path, how, timeout):
    error = on_ranks(2, vanish, how, tmp_path / "noticed", timeout=timeout)[0]
    assert "Rank 0 has lost contact" in str(error)


def written_on_one_rank(rank):
    model = net()
    engine = fl.Engine(model, [TRAIN_ALL, fl.Freeze("stem")])
    if rank:
        model.load_state_dict(net().state_dict())
    wanted = state(model.stem)
    train(engine, batches(2))
    engine.check()
    return wanted, state(model.stem), state(model)


def test_weights_loaded_on_one_rank_reach_all():
    ours, theirs = results(2, written_on_one_rank)
    assert ours[0] != ours[1] == theirs[0]
    assert ours[2] == theirs[2]


def save_and_load(rank, folder, savers):
    def engine():
        torch.manual_seed(rank)
        model = net()
        model.neck.append(nn.Dropout())
        return fl.Engine(model, [TRAIN_ALL, fl.Freeze("stem", until=3)])

    whole, data = engine(), batches(10)[rank::2]
    train(whole, data[:2])
    if rank in savers:
        whole.save(folder / str(rank))
    train(whole, data[2:])
    resumed = engine()
    resumed.load(folder / str(rank))
    train(resumed, data[2:])
    return state(whole.model), state(resumed.model)


@pytest.mark.parametrize("savers", [[0], [0, 1]])
def test_rank_0_saves_for_all_with_or_without_them(tmp_path, savers):
    (whole, resumed), theirs = results(2, save_and_load, tmp_path, savers)
    assert whole == resumed == theirs[1]
    assert [path.name for path in tmp_path.iterdir()] == ["0"]


def apart(rank):
    if not rank:
        engine = fl.Engine(net(), [TRAIN_ALL], parallel=False)
        train(engine, batches(1))
        return engine.world_size, dist.is_initialized()
    return None


def test_an_engine_can_stay_out():
    assert results(2, apart)[0] == (1, False)


def written_outside(rank):
    model = net()
    model.register_buffer("centre", torch.zeros(3))
    engine, seen = fl.Engine(model, [TRAIN_ALL]), []
    model.head.bias.data.add_(rank)
    for step, (x, y) in enumerate(batches(3)):
        output = engine(x)
        model.centre.data.add_(rank * step + 1)
        engine.backward(F.cross_entropy(output, y))
        engine.step()
        seen.append(state(model))
    return seen, model.centre.tolist()


def test_writes_outside_the_forward_pass_do_not_split_the_ranks():
    ours, theirs = results(2, written_outside)
    assert ours == theirs
    assert ours[1] == [3, 3, 3]


def restarted(rank):
    steps = []
    for _ in range(2):
        time.sleep(0.3 * rank)
        train(engine := fl.Engine(net(), [TRAIN_ALL]), batches(1))
        steps.append(engine.steps)
        dist.destroy_process_group()
    return steps


def test_a_store_that_an_earlier_attempt_has_used_is_no_obstacle():
    assert results(2, restarted) == [[1, 1], [1, 1]]

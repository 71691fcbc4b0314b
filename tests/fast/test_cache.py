"""The feature cache, against the same model run eagerly."""

import copy
import gc
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import frostline as fl
from frostline.fast.cache import features, settings
from tests.parallel.ranks import results
from tests.support import TRAIN_ALL, assert_near, batches, block, net, scramble, state, train

TRUNK = [TRAIN_ALL, fl.Freeze("stem", "body")]


def counts(engine):
    cache = engine._executor.features
    return cache.hits, cache.misses


def eager(model, *args, **kwargs):
    with torch.no_grad():
        return copy.deepcopy(model).eval()(*args, **kwargs)


def features_of(model, **options):
    return fl.Engine(model, [fl.Freeze("*")], **{"cache": "memory"} | options)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.table = nn.Parameter(torch.randn(4, 4, 4))

    def forward(self, x):
        return self.second(self.function(self, self.first(x)))


def heads(self, y):
    q, k, v = (
        y.reshape(len(y), 4, 2, 2, 1).expand(-1, -1, -1, -1, 3).permute(4, 0, 2, 1, 3).unbind(0)
    )
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def written_through_a_view(self, y):
    y[:, 0].mul_(2)
    half = y[..., :2]
    before = half + 1
    y.add_(1)
    return torch.cat([half, before], -1)


APART = {
    "norm": lambda m, y: F.layer_norm(F.gelu(y), (4,)) * m.table[0] + y.mean(1, keepdim=True),
    "attention": lambda m, y: (y @ y.transpose(1, 2) / 2).softmax(-1) @ y,
    "batch in the middle": lambda m, y: y.transpose(0, 1).tanh().sum(0),
    "merged": lambda m, y: F.linear(y.view(-1, 4), m.table[1]).view(len(y), 4, 4)[:, None, 1:3],
    "split": lambda m, y: torch.stack(y.chunk(2, 1), 0).sum(0).masked_fill(m.table[0, 0] > 0, 0),
    "in place": lambda m, y: F.relu(y.add_(1), inplace=True).to(torch.float32).contiguous(),
}
OTHERS = {
    "mean over the batch": lambda m, y: y - y.mean(0),
    "mean of all": lambda m, y: y / y.sum(),
    "softmax over the batch": lambda m, y: y.softmax(0),
    "a row": lambda m, y: y + y[0],
    "reversed": lambda m, y: y + y.flip(0),
    "by position": lambda m, y: y * m.table[: len(y)],
    "by position, whole": lambda m, y: y * m.table if len(y) == 4 else y,
    "all pairs": lambda m, y: (y[:, None] * y[None]).sum(1),
    "products of samples": lambda m, y: y.flatten(1).T[:4] @ y.flatten(1)[:, :4],
    "shuffled": lambda m, y: y.transpose(0, 1).reshape(len(y), 4, 4),
    "attention over the batch": lambda m, y: F.scaled_dot_product_attention(
        *[y.transpose(0, 1)] * 3
    ),
    "batch statistics": lambda m, y: F.batch_norm(y, None, None, training=True),
    "by size": lambda m, y: y * len(y),
    "by value": lambda m, y: y if y.sum() > 0 else -y,
    "heads": heads,
    "its own weight": lambda m, y: F.pad(F.linear(rows := y.sum(1), rows), (0, 4 - len(y))),
    "booleans": lambda m, y: y.relu().to(torch.bool).flip(1) * y,
    "a view for one sample": lambda m, y: (y[:, 0].contiguous().mul_(2), y)[1],
    "written through a view": written_through_a_view,
}


@pytest.mark.parametrize("name", APART | OTHERS)
def test_any_batch_gives_what_the_model_would(name):
    model, x = Function((APART | OTHERS)[name]), torch.randn(6, 4, 4)
    engine = features_of(model)
    for rows in ([0, 1, 2, 3], [3, 4, 0, 5], [2], [1, 1, 5], [0, 1, 2, 3]):
        got, want = engine(x[rows]), eager(model, x[rows])
        assert_near(got, want)
        assert got.stride() == want.stride()
    if name in APART:
        assert counts(engine) == (10, 6)


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(20, 8), nn.Embedding(9, 8)
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(8, 2)

    def forward(self, ids, *, padding):
        x = self.words(ids) + self.places(torch.arange(ids.shape[1])[None])
        return self.head(self.encoder(x, src_key_padding_mask=padding)[:, 0])


def test_a_transformer_with_keywords_is_one_entry_a_sample():
    model, ids = Text(), torch.randint(20, (3, 5))
    engine = fl.Engine(model, [TRAIN_ALL, fl.Freeze(~fl.select("head"))], cache="memory")
    padding = torch.zeros(3, 5, dtype=torch.bool)
    for _ in range(2):
        assert_near(engine(ids, padding=padding), eager(model, ids, padding=padding))
        padding[1, 3:] = True
    assert counts(engine) == (2, 4)


class Forked(nn.Module):
    """Two values cross, and a third is held but never read again."""

    def __init__(self):
        super().__init__()
        self.stem, self.body, self.deep = block(3, 6), fl.Residual(block(6, 6)), block(6, 6)
        self.early, self.late = nn.Conv2d(6, 3, 1), nn.Conv2d(6, 3, 1)

    def forward(self, x):
        unused = self.stem(x)
        middle = self.body(unused)
        return (self.late(self.deep(middle)) + self.early(middle)).mean((2, 3))


def test_training_matches_and_only_what_crosses_is_stored():
    model, rules = scramble(Forked()), [TRAIN_ALL, fl.Freeze("stem", "body", "deep")]
    plain = fl.Engine(copy.deepcopy(model), rules, fast=False)
    engine = fl.Engine(model, rules, cache="memory")
    for one in (engine, plain):
        train(one, batches(2) * 3)
    torch.testing.assert_close(model.state_dict(), plain.model.state_dict())
    assert counts(engine) == (32, 16)
    assert engine.explain().data["cache"]["hits"] == 32


def test_a_hit_runs_no_frozen_convolution():
    engine, ((x, _),) = fl.Engine(net(), TRUNK, cache="memory"), batches(1)
    engine(x)
    with torch.profiler.profile() as profile:
        engine(x)
    names = [event.name for event in profile.events()]
    assert names.count("aten::conv2d") == 1
    assert not any("mkldnn::" in name for name in names)


@pytest.mark.parametrize("half", [False, True])
def test_a_samples_bytes_do_not_depend_on_its_batch_or_on_a_hit(half):
    layers = nn.Conv2d(3, 128, 3), nn.ReLU(), nn.Conv2d(128, 128, 3, padding=1), nn.Flatten()
    model, x = nn.Sequential(*layers, nn.Linear(128 * 36, 7)), 1e6 * torch.randn(9, 3, 8, 8)
    cache = fl.Cache(half=half)
    warm = features_of(model, cache=cache)
    whole = warm(x)
    assert_near(whole, eager(model, x), 5e-4 if half else 1e-5)
    for rows in ([8], [4, 2, 7], list(range(9))[::-1]):
        assert warm(x[rows]).equal(whole[rows])
        assert features_of(copy.deepcopy(model), cache=cache)(x[rows]).equal(whole[rows])


def test_recording_leaves_no_cycles_that_hold_values():
    engine, x = features_of(Function(APART["attention"])), torch.randn(2, 4, 4)
    gc.disable()
    try:
        engine(x)
    finally:
        gc.enable()
    assert counts(engine) == (0, 2)


def test_it_cannot_be_stale(tmp_path):
    model, ((x, y),) = net(), batches(1)
    engine = fl.Engine(model, TRUNK, cache=tmp_path)

    def thaw():
        engine.unfreeze("body")
        train(engine, [(x, y)])
        engine.release("body")

    def untracked():
        model.stem[0].weight.data.mul_(2)
        engine.refresh()

    changes = (
        thaw,
        untracked,
        lambda: model.load_state_dict(net().state_dict()),
        lambda: model.body[1].running_var.add_(1),
        lambda: setattr(model.stem[1], "eps", 0.5),
        lambda: setattr(model.stem[0], "padding", (2, 2)),
        lambda: x[1].numpy().__iadd__(1),
        lambda: (model.double(), setattr(x, "data", x.double())),
    )
    for change in changes:
        engine.train()(x)
        change()
        assert_near(engine.eval()(x), eager(model, x))


@pytest.mark.parametrize("cache", [None, "memory"])
def test_an_input_that_numpy_overwrites_is_read_in_time(cache):
    class Wiping(nn.Sequential):
        def forward(self, x):
            array, y = x.numpy(), super().forward(x)
            array[:] = 0
            return y

    model, x = Wiping(block(3, 6)), torch.randn(2, 3, 8, 8)
    assert_near(features_of(model, cache=cache)(x.clone()), eager(model, x))


def test_python_randomness_and_hooks_run_on_every_call():
    model, x, seen = Function(lambda m, y: y * random.choice((1, 2))), torch.randn(2, 4, 4), []
    model.first.register_forward_hook(lambda *_: seen.append(1))
    engine = features_of(model)
    assert len({engine(x).sum().item() for _ in range(30)}) == 2
    assert (len(seen), counts(engine)[1]) == (30, 4)


def test_what_follows_a_trainable_layer_is_not_stored():
    engine = fl.Engine(net(), [TRAIN_ALL, fl.Freeze("body")], cache="memory").eval()
    with torch.no_grad():
        assert_near(engine(batches(1)[0][0]), eager(engine.model, batches(1)[0][0]))
    assert counts(engine) == (0, 0)


def test_a_result_that_does_not_match_the_layers_as_written_is_not_trusted():
    layers = nn.Conv2d(128, 128, 3, padding=1, bias=False), nn.Conv2d(128, 128, 3, bias=False)
    model = nn.Sequential(layers[0])
    model[0].weight.data -= model[0].weight.data.mean(1, keepdim=True)
    x = 1e5 + torch.randn(2, 128, 24, 24)
    engine = features_of(model)
    with pytest.warns(fl.FrostlineWarning, match="not cached"):
        assert engine(x).equal(eager(model, x))
    assert counts(engine) == (0, 0)


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_budget_below_an_epoch_still_hits_and_makes_room_after_a_change(tmp_path, on_disk):
    model, x = nn.Linear(4, 2500), torch.randn(40, 4)
    cache = fl.Cache(tmp_path if on_disk else "memory", gigabytes=205_000e-9)
    engine = features_of(model, cache=cache)
    for _ in range(2):
        before = counts(engine)[0]
        for _ in range(4):
            engine(x)
        assert counts(engine)[0] - before >= 3 * 18
        assert 190_000 < engine._executor.features.store.used <= 205_000
        model.bias.detach().add_(1)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) <= 205_008


def test_a_folder_outlasts_its_engine_and_any_damage(tmp_path):
    model, x = net(), batches(1)[0][0]
    want = features_of(model, cache=tmp_path)(x)
    (tmp_path / "mine.txt").write_text("kept")
    first, second, third, _ = (p for p in tmp_path.glob("*/*/*"))
    first.write_bytes(b"")
    second.write_bytes(third.read_bytes())
    for expected in ((2, 2), (4, 0)):
        engine = features_of(copy.deepcopy(model), cache=str(tmp_path))
        assert engine(x).equal(want)
        assert counts(engine) == expected
    features_of(model, cache=fl.Cache(tmp_path, gigabytes=1e-9))
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] in (
        ["mine.txt", "used"],
        ["used", "mine.txt"],
    )


def test_entries_under_another_version_of_the_keys_are_not_read(tmp_path, monkeypatch):
    model, x = net(), batches(1)[0][0]
    features_of(model, cache=tmp_path)(x)
    monkeypatch.setattr(features, "_KEY_VERSION", 0)
    engine = features_of(model, cache=tmp_path)
    engine(x)
    assert counts(engine) == (0, 4)


def shared_folder(rank, folder):
    engine, data = fl.Engine(net(), TRUNK, cache=folder), batches(4)
    train(engine, data[rank::2] + data[1 - rank :: 2])
    return counts(engine), state(engine.model)


def test_ranks_share_a_folder(tmp_path):
    ours, theirs = results(2, shared_folder, tmp_path)
    assert ours == theirs
    assert ours[0] == (8, 8)


def wide():
    torch.manual_seed(0)
    trunk = nn.Sequential(block(3, 64), block(64, 64), nn.AdaptiveAvgPool2d(2), nn.Flatten())
    return nn.Sequential(trunk, nn.Linear(256, 3))


def fit(data, model=None, rules=(), **options):
    model, options = model or wide(), {"epochs": 3, "device": "cpu"} | options
    fl.fit(model, [TRAIN_ALL, fl.Freeze("0"), rules], data, F.cross_entropy, **options)
    return state(model)


class Jittered(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + torch.rand(()), y


class Shaking(nn.Sequential):
    def forward(self, x):
        return super().forward(x + torch.rand(()))


def loader(kind=TensorDataset):
    torch.manual_seed(1)
    return DataLoader(kind(torch.randn(10, 3, 20, 20), torch.randint(3, (10,))), 4, shuffle=True)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, "Cache on: 12 inputs"),
        ({"data": list(loader())}, "20 hits and 10 misses"),
        ({"epochs": 1}, "Cache off: only 0% of the samples"),
        ({"data": loader(Jittered)}, "Cache off: augmentation makes every input new"),
        ({"model": Shaking(*wide())}, "Cache off: too little frozen work depends on the input"),
        ({"rules": fl.Freeze("0", stats="batch")}, "Cache off: the frozen part is not a fixed"),
        ({"epochs": 1, "cache": fl.Cache(half=True)}, "in memory, in half precision (lossy)"),
    ],
)
def test_fit_decides_and_says_so(capsys, options, said):
    fit(**{"data": loader()} | options)
    assert said in capsys.readouterr().err


def test_resuming_with_a_cold_cache_is_exact(tmp_path, capsys):
    fit(loader(), epochs=None, steps=7, out=tmp_path)
    resumed = fit(loader(), out=tmp_path, resume=True)
    assert capsys.readouterr().err.count("Cache on") == 2
    assert resumed == fit(loader()) == fit(loader(), cache=tmp_path / "features")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"cache": True}, "cache must be"), ({"cache": "memory", "fast": False}, "fast path")],
)
def test_bad_arguments(options, message):
    with pytest.raises(fl.FrostlineError, match=message):
        fl.Engine(net(), TRUNK, **options)


@pytest.mark.parametrize("limit, budget", [(8e8, 1e8), (float("inf"), 4e9), (-1, 0)])
def test_the_default_budget_is_a_share_of_what_the_process_may_have(monkeypatch, limit, budget):
    monkeypatch.setattr(settings, "memory_limit", lambda: limit)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert settings.budget_of(fl.Cache()) == budget


class Between(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.first, self.second = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1)
        self.register_buffer("spoilt", torch.full((8, 1, 1), torch.nan))

    def forward(self, x):
        return self.second(self.function(self, self.first(x).relu())).relu()


@pytest.mark.parametrize(
    "function",
    [lambda m, y: (y - 9).log(), lambda m, y: y / y, lambda m, y: y * m.spoilt],
    ids=["log", "division", "shared tensor"],
)
def test_a_nan_made_inside_the_frozen_part_is_not_hidden(function):
    model, x = Between(function), torch.randn(2, 8, 8, 8)
    expected = eager(model, x).isnan()
    assert expected.any()
    engine = features_of(model)
    for _ in range(2):
        assert torch.equal(engine(x).isnan(), expected)


def test_a_nan_is_not_hidden_after_clean_batches_have_earned_trust():
    model, x = Between(lambda m, y: (99 - y).sqrt()), torch.randn(2, 8, 8, 8)
    engine = features_of(model)
    assert engine(x).isfinite().all()
    expected = eager(model, 1e4 * x).isnan()
    assert expected.any()
    assert torch.equal(engine(1e4 * x).isnan(), expected)

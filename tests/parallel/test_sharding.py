"""A sharded `Engine` against one process. Each group of ranks is started once, for many checks."""

import gc
import json
import shutil
import warnings
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.utils.checkpoint import checkpoint

import frostline as fl
from frostline.codecs.tensor_files import read_model_tensors
from tests.parallel.ranks import Shared, results
from tests.support import FIXTURES, TRAIN_ALL, batches, net

WORDS, WIDTH, BATCHES = 11, 6, 4
ADAM = fl.Optimize("*", fl.AdamW(lr=0.01, eps=1e-3, weight_decay=0.1))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = (
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 3),
            nn.Linear(3, WIDTH),
        )

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class Model(nn.Module):
    """It has a tied pair, a scalar, and tensors with fewer rows than there are ranks."""

    def __init__(self, recomputes=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.layers = nn.Embedding(WORDS, WIDTH), nn.ModuleList(Block() for _ in "abc")
        self.head, self.scale = nn.Linear(WIDTH, WORDS), nn.Parameter(torch.tensor(0.5))
        self.head.weight, self.recomputes = self.embed.weight, recomputes

    def forward(self, words, skip=None):
        x = self.embed(words)
        for layer in (layer for number, layer in enumerate(self.layers) if number != skip):
            x = checkpoint(layer, x, use_reentrant=False) if self.recomputes else layer(x)
        return self.head(x) * self.scale


def words(step, number):
    generator = torch.Generator().manual_seed(10 * step + number)
    return torch.randint(WORDS, (2, 5), generator=generator)


def loss_of(model, step, number, skip=None):
    given = words(step, number)
    return F.cross_entropy(model(given, skip).flatten(0, 1).float(), given.roll(1, 1).flatten())


def update(engine, count=BATCHES, skip=lambda number: None):
    for number in range(count)[engine.rank :: engine.world_size]:
        engine.backward(loss_of(engine, engine.steps, number, skip(number)), weight=1 + number % 2)
    return engine.step()


def whole(model):
    state = model.state_dict()
    return {n: t.full_tensor() if isinstance(t, DTensor) else t.clone() for n, t in state.items()}


def steady(engine, steps=5):
    for _ in range(steps):
        update(engine)


def uneven(engine):
    for count in (1, 3, 5, 2):
        with torch.inference_mode():
            for _ in range(engine.rank):
                engine(words(0, 0))
        update(engine, count, skip=lambda number: number % 4)


def by_hand(engine):
    update(engine)
    for number in range(BATCHES)[engine.rank :: engine.world_size]:
        loss = loss_of(engine, 1, number)
        engine.freeze("embed", "head", "layers.1")
        engine.backward(loss)
    engine.step()
    engine.release("*")
    steady(engine, 2)


def in_phases(engine):
    for step in range(3):
        for offset, name in enumerate("ab"):
            with engine.phase(name):
                for number in range(3)[engine.rank :: engine.world_size]:
                    engine.backward(loss_of(engine, step, number + offset))
        engine.step()


THAWS = [ADAM, fl.Freeze("layers.0", until=2), fl.Freeze("layers.2", since=3), fl.EMA(decay=0.5)]
THAWS += [fl.Clip(norm=0.1), fl.Freeze("embed.weight", "head.weight", rows=[0, 1, 2, 7])]
PHASES = [
    fl.Phase(name, part, fl.Optimize(part, fl.SGD(lr=0.1, momentum=0.9)))
    for name, part in (("a", "layers.0"), ("b", "layers.2"))
]
CASES = {
    "thaws, rows, clipping and averages": (Model, THAWS, steady),
    "uneven data and blocks": (Model, [ADAM, fl.Freeze("layers.1.up")], uneven),
    "uneven and recomputed": (partial(Model, True), [TRAIN_ALL, fl.Freeze("layers.0")], uneven),
    "calls by hand": (Model, [ADAM, fl.OnThaw("*", reset=True, warmup_steps=2)], by_hand),
    "phases": (Model, PHASES, in_phases),
    "stochastic depth": (Model, [ADAM, fl.StochasticDepth("layers", 0.3)], steady),
    "depth by sample": (Model, [ADAM, fl.StochasticDepth("layers", 0.2, True)], steady),
    "cut gradients": (
        Model,
        [TRAIN_ALL, fl.StopGradient("layers.2"), fl.Freeze("layers.[01]")],
        steady,
    ),
    "other optimizers": (
        Model,
        [fl.Optimize("*", fl.AdaGrad(l1=0.01, eps=1e-3)), fl.Clip(value=0.1)],
        steady,
    ),
    "loss scale": (Model, [TRAIN_ALL, fl.LossScale(2.0**127)], partial(steady, steps=8)),
}


def train(case):
    make, rules, run = CASES[case]
    engine = fl.Engine(make(), rules, shard=True, probe=words(0, 0), fast=False)
    run(engine)
    engine.check()
    found = whole(engine.model)
    if any(isinstance(rule, fl.EMA) for rule in rules):
        twin = engine.averaged()
        found |= {f"average {n}": t for n, t in twin.state_dict().items()}
        found["average's output"] = twin(words(0, 0))
    state = engine._updater.state()
    steps = {name: int(parts.get("step", -1)) for name, parts in state.items()}
    return found, steps, engine.steps, engine._integrity.ledger.entries[0]["frozen"]


def plain_pytorch():
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(4):
        model.layers[0].requires_grad_(step >= 2)
        optimizer.zero_grad()
        sum(loss_of(model, step, n) * (1 + n % 2) / 6 for n in range(BATCHES)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        optimizer.step()
    return model.state_dict()


def sharded_by_user(**options):
    model, mesh = Model(), init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in model.layers:
        fully_shard(layer, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, ignored_params={model.scale}, **options)


def as_plain_pytorch(model):
    rules = fl.Optimize("*", fl.SGD(lr=0.1, momentum=0.9)), fl.Clip(norm=0.2)
    engine = fl.Engine(model, [*rules, fl.Freeze("layers.0", until=2)], shard=True)
    steady(engine, 4)
    return whole(model)


def with_norms():
    rules = [TRAIN_ALL, fl.Freeze(fl.upto("stem")), fl.Freeze("body", until=2)]
    for shard in (True, False):
        torch.manual_seed(0)
        engine = fl.Engine(net(), rules, shard=shard)
        for x, y in batches(4 * engine.world_size)[engine.rank :: engine.world_size]:
            engine.backward(F.cross_entropy(engine(x), y))
            engine.step()
        yield whole(engine.model)


def traffic():
    """Return the bytes of gradients that one update sends, and the elements that a rank holds."""
    engine = fl.Engine(Model(), [ADAM, fl.Freeze(~fl.select("layers.1.down"))], shard=True)
    communicator = engine._communicator
    with mock.patch.object(
        communicator, "reduce_scatter", wraps=communicator.reduce_scatter
    ) as sent:
        update(engine, engine.world_size)
    held = engine.model.layers[0].down.weight.to_local().numel()
    said = engine.explain(words(0, 0)) if engine.rank == 0 else ""
    engine.close()
    return (
        [call.args[0].numel() for call in sent.call_args_list],
        held,
        set(engine._updater.state()),
        str(said),
    )


def outcome(function, *arguments):
    try:
        function(*arguments)
    except fl.FrostlineError as error:
        return str(error)


def refusals():
    def engine(model, *rules, **options):
        return outcome(lambda: fl.Engine(model, rules or ADAM, shard=True, **options))

    mixed, model = Model(), Model()
    mixed.layers[1].up.bfloat16()
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    by_columns = fully_shard(
        nn.Linear(4, 4, False), mesh=mesh, shard_placement_fn=lambda _: Shard(1)
    )
    with mock.patch("frostline.engine.distributed.sharding_checks.memory_limit", lambda: 100):
        too_large = engine(model)
    return {
        "may need the whole of": engine(model, fl.Optimize("*", fl.YellowFin())),
        "FrozenPrecision needs": engine(
            model, ADAM, fl.Freeze("layers"), fl.FrozenPrecision("int8")
        ),
        "cache= does not work": engine(model, cache="memory"),
        "compile= does not work": engine(model, compile=True),
        "needs all ranks": engine(model, parallel=False),
        "the parameters of each would take": too_large,
        "is still whole": "is still whole" * (type(model.embed.weight) is nn.Parameter),
        "one type for all that trains": engine(mixed),
        "sharded in another way": engine(by_columns),
        "called by itself": outcome(fl.Engine(model, ADAM, shard=True).model.embed, words(0, 0)),
    }


@mock.patch("frostline.engine.distributed.shard_server._BYTES_OF_SMALL_TENSOR", 0)
def tampered():
    """These tensors are hashed as large ones are, by their shards first."""
    engine = fl.Engine(Model(), [ADAM, fl.Freeze("layers.0")], shard=True)
    update(engine)
    if engine.rank == 1:
        engine.model.layers[0].down.weight.to_local().detach().numpy()[0] += 1
    return outcome(engine.check)


def is_freed():
    engine = fl.Engine(Model(), THAWS, shard=True)
    update(engine)
    engine.close()
    model = weakref.ref(engine.model)
    del engine
    gc.collect()
    return model() is None


def saved(folder):
    """Go on from a checkpoint of this many ranks, and from one of a single process."""
    engine = fl.Engine(Model(), THAWS, shard=True)
    steady(engine, 1)
    engine.save(folder / "saved")
    steady(engine, 1)
    engine.save(folder / "saved")
    at_save = whole(engine.model)
    steady(engine, 3)
    found = {"at save": at_save, "unbroken": whole(engine.model)}
    for name in ("saved", "alone", "released"):
        other = fl.Engine(Model(), THAWS, shard=True)
        other.load(folder / name)
        steady(other, 3)
        found[name] = whole(other.model)
    with mock.patch("frostline.codecs.sharded_folders.sync_folder", side_effect=fl.FrostlineError):
        outcome(engine.save, folder / "saved")
    found["alone in save"] = outcome(
        engine.save if engine.rank else lambda _: engine.check(), folder / "x"
    )
    return found


def in_half(folder):
    engine = fl.Engine(Model().bfloat16(), THAWS, shard=True)
    steady(engine, 2)
    engine.save(folder / "half")
    steady(engine, 2)
    other = fl.Engine(Model().bfloat16(), THAWS, shard=True)
    other.load(folder / "half")
    steady(other, 2)
    return whole(engine.model), whole(other.model)


def parts_of_a_dict():
    torch.manual_seed(0)
    model = nn.ModuleDict(
        {"first": nn.Linear(4, 4), "second": nn.Sequential(nn.ReLU(True), nn.Linear(4, 1))}
    )
    engine = fl.Engine(model, TRAIN_ALL, shard=True)
    for _ in range(2):
        engine.backward(model.second(model.first(torch.ones(2, 3, 4))).mean())
        engine.step()
    return whole(model)


def audited(kind):
    """Rank 1 has no rows of `single`."""
    model = Model()
    nn.init.zeros_(model.layers[2].down.weight)  # The layer before it gets a gradient of zero.
    model.single, model.unused = nn.Linear(WORDS, 1), nn.Linear(2, 2)
    model.register_forward_hook(lambda m, _, output: output * m.single(output), prepend=True)
    model.to(torch.bfloat16 if kind == "half" else torch.float32)
    rules = [ADAM, fl.Freeze("layers.0", "embed", "head")]
    if kind == "sharded inside":
        model.layers[0].requires_grad_(False)
    else:
        engine = fl.Engine(model, rules, shard=True)
    with fl.audit(model) as found:
        if kind == "sharded inside":
            engine = fl.Engine(model, rules, shard=True)
        steady(engine, 2)
        if kind == "written" and engine.rank:
            model.layers[0].down.weight.to_local().detach().numpy()[0] += 1
        engine(words(0, 0))  # This leaves the root gathered.
    return {(f.name, f.cause) for f in (*found.leaks.values(), *found.warnings)}, found.frozen


AUDITS = "half", "sharded inside", "written"


def everything(rank, folder):
    found = Shared()
    for case in CASES:
        found.run(case, train, case)
    found.run("plain", lambda: as_plain_pytorch(Model()))
    found.run("user", lambda: as_plain_pytorch(sharded_by_user()))
    mixed = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    found.run("mixed", lambda: as_plain_pytorch(sharded_by_user(mp_policy=mixed)))
    found.run("norms", lambda: list(with_norms()))
    for function in (traffic, refusals, tampered, parts_of_a_dict, is_freed):
        found.run(function.__name__, function)
    for kind in AUDITS:
        found.run(f"audit {kind}", audited, kind)
    for function in (saved, in_half):
        found.run(function.__name__, function, folder)
    return found


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    engine = fl.Engine(Model(), THAWS, fast=False)
    steady(engine, 2)
    engine.save(folder / "alone")
    shutil.copytree(FIXTURES / "formats/sharded-1", folder / "released")
    return results(2, everything, folder), folder


def assert_close(got, wanted, within=2e-6):
    torch.testing.assert_close(got, wanted, rtol=0, atol=within)


@pytest.mark.parametrize("case", CASES)
def test_every_rule_gives_what_one_process_does(ranks, case):
    tensors, *facts = train(case)
    for found in ranks[0]:
        assert_close(found[case][0], tensors, 1e-5)
        assert list(found[case][1:]) == facts
    start = Model().state_dict()
    for name in (name for name, tensor in tensors.items() if name in start):
        same = tensors[name] == start[name]
        assert torch.equal(ranks[0][0][case][0][name][same], start[name][same])


def on_four(rank, folder):
    engine = fl.Engine(Model(), THAWS, shard=True)
    engine.load(folder / "saved")
    steady(engine, 2)
    engine.save(folder / "of four")
    return train("uneven data and blocks")[0]


def test_four_ranks_of_which_some_have_no_rows(ranks):
    wanted = train("uneven data and blocks")[0]
    for got in results(4, on_four, ranks[1]):
        assert_close(got, wanted, 1e-5)
    engine = fl.Engine(Model(), THAWS)
    engine.load(ranks[1] / "of four")
    steady(engine, 1)
    assert_close(engine.model.state_dict(), ranks[0][0]["saved"]["unbroken"], 1e-5)


@pytest.mark.parametrize(("case", "within"), [("plain", 2e-6), ("user", 2e-6), ("mixed", 0.01)])
def test_it_agrees_with_plain_pytorch_whoever_sharded(ranks, case, within):
    assert_close(ranks[0][0][case], plain_pytorch(), within)


def test_statistics_are_those_of_replicas(ranks):
    for found in ranks[0]:
        assert_close(*found["norms"])


def test_the_parts_of_a_module_dict_can_be_called(ranks):
    assert_close(ranks[0][0]["parts_of_a_dict"], parts_of_a_dict())


def test_what_is_frozen_sends_no_gradient_and_has_no_state(ranks):
    sent, held, state, said = ranks[0][0]["traffic"]
    rows = -(-WIDTH // len(ranks[0]))
    assert (sent, held) == ([rows * 3 + rows], rows * 3)
    assert state == {"layers.1.down.weight", "layers.1.down.bias"}
    assert "weights that are sharded" in " ".join(said.split())
    assert "were not counted" not in said


def test_a_sharded_model_is_freed_once_nothing_uses_it(ranks):
    assert all(found["is_freed"] for found in ranks[0])


def test_what_cannot_be_kept_is_refused_on_every_rank(ranks):
    for found in ranks[0]:
        for wanted, said in found["refusals"].items():
            assert wanted in said


def test_a_write_to_one_ranks_shard_is_a_breach_on_all(ranks):
    for found in ranks[0]:
        assert "frozen tensor layers.0.down.weight is found changed" in found["tampered"]


@pytest.mark.parametrize("kind", AUDITS)
def test_an_audit_finds_only_what_moved(ranks, kind):
    for rank, found in enumerate(ranks[0]):
        findings, frozen = found[f"audit {kind}"]
        is_written = rank and kind == "written"
        assert findings == ({("layers.0.down.weight", "write")} if is_written else set())
        assert {"embed.weight", "layers.0.down.weight"} <= set(frozen)
        assert not {"single.weight", "layers.2.up.weight"} & set(frozen)


def test_a_checkpoint_resumes_exactly_and_on_any_number_of_ranks(ranks):
    found, folder = ranks[0][0]["saved"], ranks[1]
    assert_close(found["saved"], found["unbroken"], 0)
    assert_close(*ranks[0][0]["in_half"], 0)
    for name in ("alone", "released"):
        assert_close(found[name], found["unbroken"], 1e-5)
    engine = fl.Engine(Model(), THAWS)
    engine.load(folder / "saved")
    assert_close(engine.model.state_dict(), found["at save"], 0)
    steady(engine, 3)
    assert_close(engine.model.state_dict(), found["unbroken"], 1e-5)
    assert "out of step" in found["alone in save"]


def test_pytorch_and_diff_read_a_checkpoint(ranks, cli):
    from torch.distributed import checkpoint as dcp

    folder, wanted = ranks[1] / "saved", ranks[0][0]["saved"]["at save"]
    assert {path.suffix for path in folder.rglob("*.*")} == {".json", ".safetensors"}
    place = folder / json.loads((folder / "checkpoint.json").read_text())["folder"]
    got = {name: torch.zeros_like(tensor) for name, tensor in wanted.items() if tensor.ndim}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.load(got, storage_reader=dcp.HuggingFaceStorageReader(str(place)), no_dist=True)
    assert_close(got, {name: wanted[name] for name in got}, 0)
    assert_close(read_model_tensors(folder), wanted, 0)
    assert cli("diff", ranks[1] / "alone", folder, "--frozen", "layers.0").status == 0


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda header, file: file.unlink(), "does not exist"),
        (lambda header, file: file.write_bytes(file.read_bytes()[:-1] + b"\x7f"), "damaged"),
        (lambda header, file: header.write_text("[]"), "damaged"),
        (lambda header, file: header.write_text('{"format": 2}'), "newer than this frostline"),
    ],
)
def test_a_damaged_folder_is_refused(tmp_path, harm, words):
    folder = shutil.copytree(FIXTURES / "formats/sharded-1", tmp_path / "saved")
    harm(folder / "checkpoint.json", max(folder.rglob("*.safetensors")))
    with pytest.raises(fl.FrostlineError, match=words):
        fl.Engine(Model(), THAWS).load(folder)


def test_one_process_saves_over_a_sharded_checkpoint(tmp_path):
    folder = shutil.copytree(FIXTURES / "formats/sharded-1", tmp_path / "saved")
    engine, other = (fl.Engine(Model(), THAWS, shard=True) for _ in range(2))
    engine.load(folder)
    steady(engine, 1)
    engine.save(folder)
    other.load(folder)
    assert (other.steps, len(list(folder.rglob("*.safetensors")))) == (3, 1)

"""`fit`, resuming, and the commands for each task on an accelerator."""

import copy
import math
import warnings
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import frostline as fl
from frostline.errors import TrainingError
from frostline.run.accumulation import Accumulator
from frostline.run.loop import Loop
from tests.caffe.support import blobs_in
from tests.caffe.test_caffe_cases import Case as CaffeCase
from tests.recipes.language import save_model, write_chats, write_lines
from tests.recipes.support import COLOURS, RECIPE, draw_classes
from tests.support import TRAIN_ALL, assert_near, batches, net, oracle_optimizer, oracle_train

RULES = [TRAIN_ALL, fl.Freeze("stem")]


def fit(model, data, loss=F.cross_entropy, rules=RULES, **options):
    return fl.fit(model, rules, data, loss, epochs=1, progress=False, **options)


def weights(model):
    return torch.cat([t.flatten().float().cpu() for t in model.state_dict().values()])


@pytest.mark.parametrize(
    ("rules", "options"),
    [
        ([], {"out": "run"}),
        ([fl.Clip(norm=0.1), fl.LossScale()], {}),
        ([], {"spike_guard": False}),
        ([], {"accumulate": 2}),
    ],
    ids=["folder", "clipped and scaled", "unguarded", "accumulated"],
)
def test_an_update_of_fit_waits_once(device, counting, rules, options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    marks, data = [], batches(4 * options.get("accumulate", 1))

    class Marker(fl.Observer):
        def on_update(self, step, metrics):
            marks.append(used.waits())

    twin = copy.deepcopy(model := net())
    with counting() as used:
        result = fit(model, data, rules=[*RULES, *rules], observers=[Marker()], **options)
    assert [after - before for before, after in pairwise(marks[1:])] == [1, 1]
    wanted = fit(twin, data, rules=[*RULES, *rules], device="cpu", **options | {"out": None})
    assert result.loss == pytest.approx(wanted.loss, rel=1e-4)
    assert_near(weights(model), weights(twin), 1e-4)


def test_large_statistics_cost_no_second_wait(device, counting):
    marks, data = [], [(x * 1e3, y) for x, y in batches(1)] * 6

    def loss(outputs, y):
        marks.append(used.waits())
        return F.cross_entropy(outputs, y)

    with counting() as used:
        assert fit(model := net(), data, loss, [TRAIN_ALL]).steps == 6
    assert model.stem[1].running_var.max() > 1e3 and marks[-1] - marks[-3] == 2


def _nan_gradient(outputs, y):
    return F.cross_entropy(outputs, y) + (0 * outputs).sqrt().sum()


FAULTS = {
    "loss": lambda outputs, y: F.cross_entropy(outputs, y) * math.inf,
    "gradient": _nan_gradient,
    "spike": lambda outputs, y: F.cross_entropy(outputs, y) * 1e6,
    "no label": lambda outputs, y: F.cross_entropy(outputs, torch.full_like(y, -100)),
}


@pytest.mark.parametrize(
    ("fault", "at"),
    [*((fault, 2) for fault in (*FAULTS, "statistics", "data")), ("loss", 0), ("gradient", 0)],
)
def test_a_bad_update_ends_as_on_the_cpu(device, fault, at):
    data = [(x, (y, torch.tensor(n == at))) for n, (x, y) in enumerate(batches(4))]
    data[at][0].mul_({"statistics": 1e5, "data": math.nan}.get(fault, 1))

    def loss(outputs, targets):
        return (FAULTS.get(fault, F.cross_entropy) if targets[1] else F.cross_entropy)(
            outputs, targets[0]
        )

    def outcome(model, place):
        with warnings.catch_warnings(record=True, action="always") as said:
            try:
                result = fit(model, data, loss, device=place)
                ended = result.steps, result.spikes
            except TrainingError as error:
                ended = str(error)
        return ended, [str(w.message)[:30] for w in said if w.category is fl.FrostlineWarning]

    twin = copy.deepcopy(model := net())
    assert outcome(model, device) == outcome(twin, "cpu") != ((4, 0), [])
    assert_near(weights(model), weights(twin), 1e-4)


def test_an_overflow_lowers_the_loss_scale(device):
    def loss(outputs, y):
        return F.cross_entropy(outputs, y) * 1e21

    rules = [*RULES, fl.LossScale(2.0**64)]
    before = weights(model := net())
    result = fit(model, batches(2), loss, rules)
    assert (result.steps, result.spikes) == (0, 0) and torch.equal(weights(model), before)


def test_a_loss_module_moves_and_the_automatic_cache_stays_off(device, capsys):
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0]))
    assert fl.fit(net(), RULES, batches(2), loss, steps=2).steps == 2
    assert "Cache off: on an accelerator" in capsys.readouterr().err


def test_a_run_with_dropout_resumes_exactly_on_deterministic_kernels(device, tmp_path):
    start, settings = net(), set()
    start.pool = nn.Sequential(fl.DropBlock(3, 0.2), nn.Dropout(0.5), nn.AvgPool2d(8))

    def loss(outputs, y):
        settings.add((torch.backends.cudnn.deterministic, torch.get_deterministic_debug_mode()))
        return F.cross_entropy(outputs, y)

    fit(whole := copy.deepcopy(start), batches(4), loss)
    torch.manual_seed(5)
    fit(copy.deepcopy(start), batches(4), loss, steps=2, out=tmp_path)
    torch.manual_seed(6)
    fit(resumed := copy.deepcopy(start), batches(4), loss, out=tmp_path, resume=True)
    assert torch.equal(weights(resumed), weights(whole)) and settings == {(True, 1)}
    assert not (torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled())


def _images(*more):
    draw_classes(Path("photos"), each=3)
    Path("recipe.toml").write_text(RECIPE)
    return "recipe.toml", *more


def _table(task, target):
    rows = [
        {"image": f"photos/{name}/{n}.png", "y": target(name, n)}
        for name in COLOURS
        for n in range(3)
    ]
    return _images(write_lines("d.jsonl", rows), "--valid=d.jsonl", "--target=y", f"--task={task}")


def _tags():
    import transformers as hf

    words = hf.BertTokenizer(
        {w: n for n, w in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a"])}
    )
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
    hf.BertModel(hf.BertConfig(vocab_size=8, num_attention_heads=2, **sizes)).save_pretrained(
        "bert"
    )
    words.save_pretrained("bert")
    rows = [{"tokens": ["a", "b"] * n, "ner_tags": ["B-P", "O"] * n} for n in (1, 2, 3, 1)]
    return "hf:bert", write_lines("d.jsonl", rows), "--valid=d.jsonl"


PHOTO = ["photos/red/0.png"]
TASKS = {
    "classify": (lambda: _images("--valid=photos", "--set=train.class_weights=[1, 2, 3]"), PHOTO),
    "multilabel": (lambda: _table("multilabel", lambda name, n: [name, "red"][: 1 + n % 2]), PHOTO),
    "regress": (lambda: _table("regress", lambda name, n: len(name) + n / 2), PHOTO),
    "tag": (_tags, ["--text=a b"]),
    "generate": (
        lambda: (save_model(), write_chats(count=4), "--valid=chats.jsonl", "--set=adapter=true"),
        ["--text=red", "--new-tokens=3"],
    ),
}


def assert_same(got, wanted):
    if isinstance(wanted, dict):
        assert got.keys() == wanted.keys()
        got, wanted = list(got.values()), list(wanted.values())
    if isinstance(wanted, list):
        for pair in zip(got, wanted, strict=True):
            assert_same(*pair)
    else:
        assert got == (pytest.approx(wanted, 1e-3, 1e-4) if type(wanted) is float else wanted)


def go_through(cli, train, inputs, *data):
    """Train, resume and verify. Then evaluate and predict, as the CPU does with those weights."""

    def run(*arguments):
        done = cli(*arguments, "--json")
        assert done.status == 0 and "no sample predictions" not in done.err, done.err + done.out
        return done.data

    run("train", *train, "--out=run", "--steps=1")
    run("train", *train, "--out=run", "--steps=2", "--resume")
    run("verify", "run")
    for command in (("eval", "run", *data), ("predict", "run", *inputs)):
        assert_same(run(*command), run(*command, "--device=cpu"))


@pytest.fixture
def waits(device, monkeypatch, request):
    """The waits in each of a run's updates, without its checkpoint and validation, or None."""
    if device.type not in ("standin", "cuda"):
        return None
    found, counting = [], request.getfixturevalue("counting")

    def count(owner, name, earlier):
        def counted(*arguments, method=getattr(owner, name)):  # noqa: B008
            with counting() as used:
                result = method(*arguments)
            found.append(earlier() + used.waits())
            return result

        monkeypatch.setattr(owner, name, counted)

    count(Accumulator, "accumulate", int)
    count(Loop, "_step", found.pop)
    return found


@pytest.mark.parametrize("task", TASKS)
def test_a_task(device, cli, waits, task, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("frostline.recipes.generation._NEW_TOKENS_IN_REPORT", 2)
    prepare, inputs = TASKS[task]
    go_through(cli, prepare(), inputs)
    assert waits is None or waits[-1] == 1


def test_detection(device, cli, waits, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.cfg.write_text(tiny.cfg.read_text().replace("[dropout]", "[dropout]\ndropblock=1"))
    image = min(path for path in Path("set").rglob("*") if path.suffix in (".png", ".jpg"))
    go_through(
        cli,
        (tiny.cfg, "--data", tiny.data, "--weights", tiny.weights),
        [image],
        "--data",
        tiny.data,
    )
    assert waits is None or waits[-1] == 1


@pytest.mark.parametrize("name", ["batchnorm_residual_rmsprop", "siamese_adagrad"])
def test_a_caffe_net_trains_as_on_the_cpu(device, cli, waits, name, tmp_path):
    (tmp_path / "cpu").mkdir()
    runs = (
        CaffeCase(name).train(cli, *how)
        for how in ((tmp_path / "cpu", 3), (tmp_path, 3, "--device=auto"))
    )
    wanted, got = (blobs_in(run / "final.caffemodel") for run in runs)
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-3)
    assert waits is None or waits[-1] == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_fused_optimizer_thaws_and_resumes(device, dtype, tmp_path):
    rules = [fl.Optimize("*", fl.SGD(0.01, 0.9, fused=True)), fl.Freeze("stem", until=1)]
    first, resumed, twin = map(copy.deepcopy, [net().to(dtype)] * 3)
    data = [(x.to(dtype), y) for x, y in batches(3)]
    fit(first, data, rules=rules, out=tmp_path, steps=2)
    fit(resumed, data, rules=rules, out=tmp_path, resume=True)
    fit(twin, data, rules=rules, device="cpu")
    assert_near(weights(resumed), weights(twin), 10 * torch.finfo(dtype).resolution)


def test_the_audit_finds_what_it_does_on_the_cpu(device):
    def leaks(model, place):
        model.to(place).stem.requires_grad_(False)
        model.neck[0].weight.register_hook(torch.zeros_like)
        with fl.audit(model) as found:
            data = [(x.to(place), y.to(place)) for x, y in batches(2)]
            oracle_train(model, oracle_optimizer(model), data)
        return {name: leak.cause for name, leak in found.leaks.items()}

    assert leaks(net(), device) == leaks(net(), "cpu") != {}

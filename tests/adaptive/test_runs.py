"""Decisions in runs, recipes, stored files, callbacks and several processes."""

import json
import re
import shutil
from copy import deepcopy
from dataclasses import replace
from itertools import product
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.distributed.tensor import DTensor

import frostline as fl
from frostline.engine.checkpoint import Checkpoint
from frostline.engine.executor import Executor
from frostline.errors import FormatError, PlanError
from frostline.integrations.enforcer import BaseFreezeCallback
from frostline.proof.ledger import Ledger
from frostline.run import auto_cache
from tests.adaptive.support import ADAM, SETTLE, Stack, decisions, fit, outline, train
from tests.parallel.ranks import results
from tests.recipes.support import draw_classes, refused, trained
from tests.rows.support import batch_of, model_of
from tests.support import FIXTURES, state

RULES = {"settled": SETTLE, "sampled": fl.SampleBlocks(1, every=4, drop_state=True)}
STORED = FIXTURES / "formats" / "decisions-1"
each_rule = pytest.mark.parametrize("kind", RULES)


def entries_of(folder):
    return list(map(json.loads, (folder / "ledger.jsonl").read_text().splitlines()))


def rewrite(folder, entries):
    """Write a ledger whose chain is whole, as a faulty run would have."""
    ledger = Ledger()
    kept = ({k: v for k, v in entry.items() if k not in ("link", "format")} for entry in entries)
    lines = [json.dumps(ledger.add(**entry)) + "\n" for entry in kept]
    (folder / "ledger.jsonl").write_text("".join(lines))


@each_rule
def test_a_run_says_records_and_shows_its_decisions_and_resumes(kind, tmp_path, cli, capsys):
    wanted, said = state(fit(RULES[kind], out=tmp_path / "whole")), capsys.readouterr().err
    made = [entry["decision"] for entry in entries_of(tmp_path / "whole") if "decision" in entry]
    assert repr(RULES[kind]) in said and all(d["reason"] in said for d in made[:3])
    run = tmp_path / "run"
    for steps in (7, 8, 13):
        fit(RULES[kind], steps, out=run, resume=True)
        assert cli("verify", run).status == 0
    assert state(fit(RULES[kind], out=run, resume=True)) == wanted
    assert cli("verify", run, "--json").data["decisions"] == len(made) > 1
    assert cli("report", run, "--out", tmp_path / "page.html").status == 0
    page = (tmp_path / "page.html").read_text()
    assert all(d["reason"] in page for d in made if d["step"] < 24)
    row = re.search(r'title="layers.0.up">.*?<div>(.*?)</div>', page)[1]
    idle = sum(map(int, re.findall(r'class="frozen" style="flex:(\d+)', row)))
    drawn = sum(4 for d in made[:-1] if "layers.0" in d["stages"])
    assert idle == 24 - (made[0]["step"] if kind == "settled" else drawn)


@each_rule
def test_format_1_verifies_and_resumes(kind, tmp_path, cli):
    run = shutil.copytree(STORED / kind, tmp_path / "run")
    assert cli("verify", run, "--json").data["decisions"] > 0
    resumed, whole = fit(RULES[kind], out=run, resume=True), fit(RULES[kind])
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict())
    assert cli("verify", run).status == 0


def first_decision(entries):
    return next(entry for entry in entries if "decision" in entry and entry["step"])


def without_freeze(entries):
    step = max(entry["step"] for entry in entries if "decision" in entry)
    for entry in entries:
        entry["frozen"] = {} if entry["step"] == step else entry["frozen"]


@pytest.mark.parametrize(
    ("kind", "harm", "words"),
    [
        ("settled", lambda e: first_decision(e).pop("decision"), "other decisions than the ledger"),
        ("settled", lambda e: first_decision(e)["decision"].update(growth=[0.9]), "not settled"),
        ("settled", lambda e: first_decision(e)["decision"].update(stages=["x"]), "out of turn"),
        ("settled", lambda e: first_decision(e)["decision"].update(step=2), "a decision has stem"),
        ("settled", lambda e: first_decision(e)["decision"].pop("stages"), "cannot be read"),
        ("settled", without_freeze, "a decision has layers.2"),
        ("sampled", lambda e: first_decision(e).pop("decision"), "the ledger has no draw"),
        ("sampled", lambda e: first_decision(e)["decision"].update(stages=["x"]), "seed draws"),
        ("sampled", without_freeze, "a decision has layers"),
    ],
)
def test_a_ledger_that_disagrees_with_its_decisions_does_not_hold(kind, harm, words, tmp_path, cli):
    run = shutil.copytree(STORED / kind, tmp_path / "run")
    harm(entries := entries_of(run))
    rewrite(run, entries)
    done = cli("verify", run)
    assert done.status == 1 and words in done.out


@each_rule
def test_a_run_that_was_killed_after_any_entry_is_only_unfinished(kind, tmp_path, cli):
    run = shutil.copytree(STORED / kind, tmp_path / "run")
    (run / "final.safetensors").unlink()
    entries = [entry for entry in entries_of(run) if entry["event"] not in ("checkpoint", "end")]
    for count in range(3, len(entries)):
        rewrite(run, entries[:count])
        verdict = cli("verify", run, "--json").data
        assert (verdict["ok"], verdict["state"]) == (True, "unfinished")


def test_newer_formats_are_refused(tmp_path, cli):
    run = shutil.copytree(STORED / "settled", tmp_path / "run")
    saved = Checkpoint.read(next((run / "checkpoints").iterdir()))
    text = torch.tensor(list(b'{"format": 2}'), dtype=torch.uint8)
    for part in ({"decisions": {"format": 2}}, {"copies": {"precision/decisions": text}}):
        replace(saved, **part).write(tmp_path / "newer", {})
        before = state((engine := fl.Engine(Stack(), [ADAM, SETTLE])).model)
        with pytest.raises(FormatError, match=r"decisions .*are in format 2.* Upgrade frostline"):
            engine.load(tmp_path / "newer")
        assert state(engine.model) == before
    first_decision(entries := entries_of(run))["decision"]["format"] = 2
    rewrite(run, entries)
    done = cli("verify", run)
    assert done.status == 2 and "Upgrade frostline" in done.err


def test_a_run_without_these_rules_stores_nothing_of_them(tmp_path):
    fit(fl.Freeze("stem"), 2, out=tmp_path)
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*.*"))
    assert b"decision" not in stored and b"adaptive" not in stored


def test_what_has_settled_is_packed_and_cached_and_a_resume_does_the_same(tmp_path, capsys):
    data, passes, forward = [batch_of("classify", seed=n) for n in range(2)], [], Executor.forward

    def watched(self, *arguments):
        result = forward(self, *arguments)
        passes.append((self.fast.packed_bytes > 0, self.features and self.features.hits))
        return result

    def run(**options):
        model = model_of("bert", "classify", dropout=0.1, width=128, num_hidden_layers=4)
        rule = fl.FreezeSettled(threshold=9, every=1)
        with (
            mock.patch.object(Executor, "forward", watched),
            mock.patch.multiple(auto_cache, _LEAST_FLOPS=0, _FLOPS_PER_BYTE=0),
        ):
            fl.fit(model, [ADAM, rule], data, steps=14, device="cpu", **options)
        return state(model)

    wanted, said = run(out=tmp_path, checkpoint_every=5, keep=9), capsys.readouterr().err
    assert re.search(r"froze .*\nCache off: more may have settled.*froze .*\nCache on", said, re.S)
    assert passes[0] == (False, None) and passes[-1][0] and passes[-1][1] >= 16
    for name in ("10", "14"):
        (tmp_path / "checkpoints" / f"step-000000{name}.safetensors").unlink()
    with pytest.warns(fl.FrostlineWarning, match="goes back"):
        assert run(out=tmp_path, resume=True) == wanted


def test_a_recipe_with_either_table_has_its_own_plan(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    draw_classes(Path("photos"), each=4)
    Path("recipe.toml").write_text(
        'model = { source = "tests.support:net", pretrained = true }\ndata = "photos"\n'
        "train = { steps = 10, batch = 4 }\n"
    )
    done = trained(cli, "--set", "freeze_settled=[{}]")
    assert "FreezeSettled() may freeze" in done.err and "only the head" not in done.err
    assert "freeze_settled" in Path("run/recipe.toml").read_text()
    options = "--set", "sample_blocks.count=1", "--set", "sample_blocks.every=20%"
    done = trained(cli, *options, "--steps", 5, out="drawn")
    assert done.err.count("Of the blocks, only") == 3 and "only the head" not in done.err
    trained(cli, *options, "--resume", out="drawn")
    assert "decisions  6" in cli("verify", "drawn").out
    assert "the 3 that can train" in refused(cli, "--set", "sample_blocks.count=4")


@each_rule
def test_callbacks_refuse_them(kind):
    with pytest.raises(PlanError, match="no place for its decisions"):
        BaseFreezeCallback(RULES[kind])


def whole(model):
    tensors = model.state_dict().items()
    return {name: t.full_tensor() if isinstance(t, DTensor) else t for name, t in tensors}


QUICK = RULES | {"settled": fl.FreezeSettled(threshold=9, every=2)}


def on_two_ranks(rank, folder):
    found = {}
    for kind, shard in product(RULES, (False, True)):
        engine = fl.Engine(Stack(), [ADAM, QUICK[kind]], seed=rank, shard=shard)
        train(engine, 5).save(path := folder / f"{kind}-{shard}")
        ended = decisions(train(engine, 8)), deepcopy(whole(engine.model))
        engine.load(path)
        found[kind, shard] = *ended, whole(train(engine, 8).model)
    fit(RULES["sampled"], 5, out=folder / "run", progress=False)
    return found


def test_all_ranks_decide_as_one_process_does(tmp_path, cli):
    first, second = results(2, on_two_ranks, tmp_path)
    for (kind, shard), (made, weights, resumed) in first.items():
        alone = train(fl.Engine(Stack(), [ADAM, QUICK[kind]]), 8)
        assert made[-1]["step"] > 5 and outline(made) == outline(decisions(alone))
        assert made == second[kind, shard][0]
        for other in (resumed, second[kind, shard][1]):
            torch.testing.assert_close(weights, other, rtol=0, atol=0)
        torch.testing.assert_close(weights, dict(alone.model.state_dict()))
        alone.load(tmp_path / f"{kind}-{shard}")
        torch.testing.assert_close(weights, dict(train(alone, 8).model.state_dict()))
        assert decisions(alone)[-1].get("growth") == pytest.approx(made[-1].get("growth"), abs=1e-3)
    assert cli("verify", tmp_path / "run", "--json").data["decisions"] == 2

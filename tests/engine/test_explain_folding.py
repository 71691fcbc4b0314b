"""A deep model is explained in one screen, and what differs stays apart."""

import pytest
import torch
from torch import nn

import frostline as fl
from tests.support import TRAIN_ALL

X = torch.zeros(1, 4)


def stack(widths):
    def block(width):
        return nn.Sequential(nn.Linear(4, width), nn.Linear(width, 4), nn.LayerNorm(4))

    model = nn.Sequential()
    model.blocks, model.head = nn.Sequential(*map(block, widths)), nn.Linear(4, 2)
    return model


def rows_of(text):
    """Return the cells of each row by its whole name."""
    rows, heading = {}, ""
    for line in text.split("\n\n")[0].splitlines()[1:]:
        name, *cells = line.split()
        if cells:
            rows[heading + name if line.startswith(" ") else name] = cells
        else:
            heading = name
    return rows


def assert_one_screen(text):
    assert len(text.splitlines()) <= 40
    assert max(map(len, text.splitlines())) <= 100


@pytest.mark.parametrize("rule_for_each", [False, True])
def test_like_blocks_share_rows_that_add_them_up(rule_for_each):
    names = [f"blocks.{n}" for n in range(20)]
    freezes = list(map(fl.Freeze, names)) if rule_for_each else fl.Freeze(*names)
    text = fl.Engine(stack([4] * 30), [TRAIN_ALL, freezes]).explain(X)
    rows = rows_of(text)
    assert list(rows) == [f"blocks.{{{r}}}.{n}" for r in ("0-19", "20-29") for n in "012"] + [
        "head"
    ]
    assert rows["blocks.{0-19}.0"] == ["Linear", "frozen", "[1]", "400", "640"]
    assert rows["blocks.{20-29}.1"][1:] == ["trains", "SGD", "0.05", "0.01", "200", "320", "640"]
    assert '[1] Freeze("blocks.{0-19}")\n' in text


def test_the_data_and_the_notebook_keep_every_layer():
    text = fl.Engine(stack([4] * 30), TRAIN_ALL).explain(X)
    names = [f"blocks.{block}.{n}" for block in range(30) for n in range(3)] + ["head"]
    assert [layer["name"] for layer in text.data["layers"]] == names
    assert {len(layer) for layer in text.data["layers"]} == {10}
    assert text._repr_html_().count("<tr") == 1 + len(names)


@pytest.mark.parametrize(
    ("rules", "width"),
    [
        ([fl.Freeze("blocks.7.1.bias")], 4),
        ([fl.Freeze("blocks"), fl.Freeze("blocks.7", until=5)], 4),
        ([fl.Optimize("blocks.7.2", fl.AdamW())], 4),
        ([], 5),
    ],
)
def test_a_block_that_differs_stays_apart(rules, width):
    text = fl.Engine(stack([4] * 7 + [width] + [4] * 22), [TRAIN_ALL, rules]).explain(X)
    assert {name[:-2] for name in rows_of(text)} == {"blocks.{0-6,8-29}", "blocks.7", "he"}


def test_rates_that_fall_with_depth_are_a_range():
    rules = [fl.Multiply(f"blocks.{n}", lr=n + 1) for n in range(30)]
    text = fl.Engine(stack([4] * 30), [TRAIN_ALL, rules]).explain()
    assert rows_of(text)["blocks.{0-29}.0"][3] == "0.05..1.5"


@pytest.mark.parametrize("widths", [[4] * 16, range(1, 31)])
def test_a_small_model_and_one_without_like_blocks_are_not_folded(widths):
    text = fl.Engine(stack(widths), TRAIN_ALL).explain(X)
    assert list(rows_of(text)) == [layer["name"] for layer in text.data["layers"]]
    assert max(map(len, text.splitlines())) <= 80


def test_branches_are_folded_too():
    blocks = (fl.Residual(block, survival=1 - n / 60) for n, block in enumerate(stack([4] * 30)[0]))
    text = fl.Engine(nn.Sequential(*blocks), TRAIN_ALL).explain(X)
    assert_one_screen(text)
    skipped = sum(branch["skipped"] for branch in text.data["branches"])
    assert f"{{1-29}} 0.983..0.517 update {skipped} skipped 0" in " ".join(text.split())


@pytest.mark.parametrize("frozen", [0, 20])
def test_thirty_llama_blocks_with_lora_fit_one_screen(frozen):
    transformers, peft = map(pytest.importorskip, ("transformers", "peft"))
    sizes = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=30, **sizes))
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
    stem = "base_model.model.model.layers"
    freezes = [fl.Freeze(f"{stem}.{n}") for n in range(frozen)]
    text = fl.Engine(model, [TRAIN_ALL, freezes]).explain(torch.zeros(1, 3, dtype=torch.long))
    assert_one_screen(text)
    attention, rows = f"{stem}.{{{frozen}-29}}.self_attn.{{q,k,v,o}}_proj", rows_of(text)
    assert rows[f"{attention}.base_layer"][1] == "frozen"
    assert rows[f"{attention}.lora_{{A,B}}.default"][1] == "trains"

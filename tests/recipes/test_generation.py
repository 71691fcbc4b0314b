"""The task `generate`, from its data to its answers, against transformers alone."""

import csv
import json
import math
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from frostline.cli.train import train
from frostline.run.config import TrainConfig
from frostline.run.report.page import short_count
from tests.parallel.ranks import results
from tests.recipes.language import (
    CHATML,
    END,
    exchanges,
    save_model,
    turns,
    write_chats,
    write_lines,
)
from tests.recipes.support import refused, trained

PAIRS = exchanges(6)
SGD = 'optimize=[{optimizer="SGD", lr=0.5}]'


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("base"))


def checked(cli, net, *arguments):
    done = cli("check", net, "--json", "--set=data.split=0", *arguments)
    assert done.status == 0, done.err
    return done


def write_csv(path, header, rows):
    with Path(path).open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows([header, *rows])
    return f"--data={path}"


def write_parquet(path, rows):
    pq.write_table(pa.Table.from_pylist(rows), path)
    return f"--data={path}"


def sharegpt(prompt, answer):
    return [{"from": "human", "value": prompt}, {"from": "gpt", "value": answer}]


def in_parts(prompt, answer):
    return turns(*([{"type": "text", "text": text}] for text in (prompt, answer)))


def lines(row):
    return lambda: [write_lines("d.jsonl", (row(*pair) for pair in PAIRS))]


FORMS = {
    "messages": lines(lambda p, a: {"id": p, "source": "web", "messages": turns(p, a)}),
    "sharegpt": lines(lambda p, a: {"conversations": sharegpt(p, a)}),
    "bare lists": lines(turns),
    "parts": lines(lambda p, a: {"messages": in_parts(p, a)}),
    "completions": lines(lambda p, a: {"prompt": p, "completion": a}),
    "alpaca": lines(lambda p, a: {"instruction": p, "input": "", "output": a, "text": p + a}),
    "dolly": lines(lambda p, a: {"instruction": p, "context": "", "response": a, "category": "qa"}),
    "turns as completions": lines(lambda p, a: {"prompt": turns(p), "completion": turns(p, a)[1:]}),
    "parquet": lambda: [write_parquet("d.parquet", [{"messages": turns(*p)} for p in PAIRS])],
    "csv": lambda: [write_csv("d.csv", ["Question", "Answer"], PAIRS)],
    "json in csv": lambda: [write_csv("d.csv", ["chat"], [[json.dumps(turns(*p))] for p in PAIRS])],
    "named": lambda: [write_csv("d.csv", ["mr", "ref"], PAIRS), "--inputs=mr", "--target=ref"],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_chat_is_the_same_chat(cli, base, form):
    found, (prompt, answer) = checked(cli, base, *FORMS[form]()).data, PAIRS[0]
    assert (found["task"], found["train_samples"]) == ("generate", 6)
    assert [tuple(piece.values()) for piece in found["sample"]] == [
        (f"<s><|start|>user\n{prompt}{END}\n<|start|>assistant\n", False),
        (answer + END, True),
        ("\n", False),
    ]


def test_check_marks_the_trained_part_and_keeps_text_as_text(cli, base):
    data = write_lines("d.jsonl", [{"prompt": "\x1b[2J", "completion": "red"}] * 2)
    shown = cli("check", base, data).out
    assert f"  | [[red{END}]]" in shown and "\\x1b[2J" in shown and "\x1b" not in shown


def test_plain_texts_come_from_a_table_or_from_paragraphs(cli, base):
    Path("book.txt").write_bytes(b"a tall tree,\r\na stone\r\n\r\n\r\nred apple\r\n")
    table = write_lines("d.jsonl", [{"text": "a tall tree,\na stone"}, {"text": "red apple"}])
    first, second = (checked(cli, base, data).data for data in ("--data=book.txt", table))
    assert first["sample"][1] == {"text": f"a tall tree,\na stone{END}", "trained": True}
    assert first == second and first["train_samples"] == 2


def test_labels_make_a_language_model_a_classifier_unless_it_is_told_otherwise(cli, base):
    data = write_csv("d.csv", ["text", "label"], [(p, n % 2) for n, (p, _) in enumerate(PAIRS)])
    assert checked(cli, base, data).data["task"] == "classify"
    assert checked(cli, base, data, "--task=generate").data["target"] is None


def test_answers_to_one_prompt_stay_on_one_side_of_the_split(cli, base):
    rows = [{"prompt": f"p {n % 8}", "completion": f"a {n}"} for n in range(24)]
    done = cli("check", base, write_lines("d.jsonl", rows), "--json")
    assert (done.data["train_samples"], done.data["valid_samples"]) == (18, 6)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [{"role": "narrator", "content": "x"}]}, "has the role 'narrator'"),
        ({"messages": [{"role": "user"}]}, 'has no "content" in message 1'),
        ({"messages": None}, "is no list of messages"),
        ({"messages": turns([{"type": "image"}], "x")}, "something other than text"),
    ],
)
def test_a_faulty_chat_is_named_by_its_line(cli, base, row, message):
    data = write_lines("d.jsonl", [{"messages": turns("a", "b")}] * 2 + [row])
    error = refused(cli, data, net=base)
    assert "d.jsonl:3" in error and message in error


def test_two_readings_and_a_misfit_model_are_errors(cli, base):
    both = write_csv("d.csv", ["mr", "ref"], [(f"{p} x y", f"{p} {a}") for p, a in PAIRS])
    assert "--inputs" in refused(cli, both, net=base)
    hf.BertConfig().save_pretrained("bert")
    assert "cannot write texts" in refused(cli, write_chats(), net="hf:bert")
    small = cli("check", save_model("small", vocab_size=100), write_chats())
    assert "163 new tokens" in small.out


def test_cut_samples_are_counted_and_those_without_labels_dropped(cli, base):
    pairs = ("a", "b"), ("a", "b" * 40), ("a" * 40, "b"), ("a", " ")
    data = write_lines("d.jsonl", [{"messages": turns(*pair)} for pair in pairs])
    done = checked(cli, base, data, "--set=data.tokens=32")
    assert [done.data[key] for key in ("train_samples", "cut_texts", "dropped")] == [2, 2, 2]
    assert "dropped, for having no token to learn, the first at" in done.err
    assert "no sample has a token to learn" in refused(cli, data, "--set=data.tokens=8", net=base)


def weights_after(rank, folder, base, out, *settings):
    os.chdir(folder)
    settings = "train.steps=2", SGD, *settings
    paths = {"net": base, "data": "chats.jsonl", "valid": "chats.jsonl", "out": out}
    paths = {key: Path(path) for key, path in paths.items()}
    loss = train(TrainConfig(**paths, settings=settings, device="cpu")).data["loss"]
    return loss, load_file(f"{out}/final.safetensors")


def test_the_loss_is_a_mean_over_tokens_however_an_update_is_divided(base, tmp_path):
    write_chats()
    whole = weights_after(0, tmp_path, base, "a", "train.batch=8")
    parts = weights_after(0, tmp_path, base, "b", "train.batch=2", "train.accumulate=4")
    ranks = results(2, weights_after, tmp_path, base, "c", "train.batch=8")[0]
    for other in (parts, ranks):
        torch.testing.assert_close(other, whole, rtol=1e-5, atol=1e-6)


def plain_loss(model, words, pairs):
    total = count = 0
    for prompt, answer in pairs:
        if model.config.is_encoder_decoder:
            ids, labels = words(prompt)["input_ids"], words(answer)["input_ids"]
        else:
            labels = [*words(answer, add_special_tokens=False)["input_ids"], 1]
            ids = plain_prompt(model, words, prompt) + labels
        size = len(labels)
        labels = labels if model.config.is_encoder_decoder else [-100] * (len(ids) - size) + labels
        loss = model(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss
        total, count = total + loss.item() * size, count + size
    return total / count


def plain_prompt(model, words, prompt):
    if words.chat_template:
        apply = words.apply_chat_template
        return apply(turns(prompt), add_generation_prompt=True, return_dict=False)
    return words(prompt if model.config.is_encoder_decoder else f"{prompt}\n")["input_ids"]


def plain_answer(model, words, prompt, tokens):
    ids = torch.tensor([plain_prompt(model, words, prompt)])
    found = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens)[0]
    start = 1 if model.config.is_encoder_decoder else ids.shape[1]
    return words.decode(found[start:], skip_special_tokens=True)


@pytest.mark.parametrize(("kind", "template"), [("llama", CHATML), ("gpt2", None), ("t5", None)])
def test_a_run_scores_and_answers_as_its_export_does_in_transformers(cli, kind, template):
    net, pairs = save_model(kind=kind, template=template), exchanges()
    data = write_chats(), "--valid=chats.jsonl", "--set=train.steps=6", "--set=optimize.lr=0.02"
    done = trained(cli, *data, net=net).data
    assert cli("verify", "run").status == 0
    assert cli("export", "run", "--format=native", "--out=out").status == 0
    auto = hf.AutoModelForSeq2SeqLM if kind == "t5" else hf.AutoModelForCausalLM
    model, words = auto.from_pretrained("out"), hf.AutoTokenizer.from_pretrained("out")
    loss, before = plain_loss(model, words, pairs), auto.from_pretrained("base")
    assert loss < plain_loss(before, words, pairs) and words.chat_template == template
    for scores in (done, cli("eval", "run", "--json").data):
        assert scores["loss"] == pytest.approx(loss, rel=1e-4)
        assert scores["perplexity"] == pytest.approx(math.exp(loss), rel=1e-3)

    answers = cli("predict", "run", "chats.jsonl", "--text=a tall tree", "--new-tokens=5", "--json")
    prompts = [*(prompt for prompt, _ in pairs), "a tall tree"]
    wanted = [plain_answer(model, words, prompt, 5) for prompt in prompts]
    assert [one["text"] for one in answers.data] == wanted

    first = json.loads(Path("run/samples.json").read_text())["samples"][0]
    assert first["before"] == plain_answer(before, words, prompts[0], 48)
    assert first["answer"] == plain_answer(model, words, prompts[0], 48)
    assert cli("report", "run").status == 0
    page, count = (
        Path("run/report.html").read_text(),
        cli("check", "run", "--json").data["parameters"],
    )
    assert page.index(f"<dd>{pairs[0][1]}</dd>") < page.rindex("How far each layer moved")
    assert f"of {short_count(count)} parameters" in page
    if kind != "t5":
        assert "only 255 fit" in cli("predict", "run", "--text", "x" * 300).err


def test_a_run_keeps_its_own_template_and_resumes_to_the_same_bytes(cli):
    net, data = save_model(kind="gpt2", template=None), write_chats()
    Path("own.jinja").write_text(CHATML)
    given = data, "--set=data.chat_template=own.jinja", "--set=train.steps=3"
    trained(cli, *given, net=net, out="whole")
    trained(cli, *given, "--steps=1", net=net)
    trained(cli, *given, "--resume", net=net)
    assert len({Path(f"{run}/final.safetensors").read_bytes() for run in ("run", "whole")}) == 1
    Path("own.jinja").unlink()
    assert cli("export", "run", "--format=native", "--out=out").status == 0
    assert hf.AutoTokenizer.from_pretrained("out").chat_template == CHATML

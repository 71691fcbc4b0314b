"""`fit` without a loss, against a plain loop that takes each update as one large batch."""

import pytest
import torch
import transformers as hf
from torch import nn
from torch.utils.data import DataLoader

import frostline as fl
from tests.parallel.ranks import on_ranks, results
from tests.support import state

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 20}
SIZES |= {"num_attention_heads": 2, "pad_token_id": 0, "initializer_range": 0.2}
BERT = SIZES | {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
KINDS = {
    "causal": (hf.LlamaForCausalLM, SIZES, "model.layers.0"),
    "masked": (hf.BertForMaskedLM, BERT, "bert.encoder.layer.0"),
    "classifier": (hf.BertForSequenceClassification, BERT, "bert.encoder.layer.0"),
}
LENGTHS = [[9, 8, 7], [2], [3, 2], [6, 2, 2, 5]]


class Opaque(torch.autograd.Function):
    """Hides how a loss was computed."""

    @staticmethod
    def forward(context, loss):
        return loss.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient


def build(kind, is_opaque=False):
    torch.manual_seed(0)
    model = KINDS[kind][0](KINDS[kind][0].config_class(**KINDS[kind][1]))
    if is_opaque:
        model.register_forward_hook(lambda _, __, outputs: (Opaque.apply(outputs.loss),))
    return model


def texts():
    draw = torch.Generator().manual_seed(1)
    return [[torch.randint(1, 20, (n,), generator=draw) for n in batch] for batch in LENGTHS]


def collate(kind, rows):
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    labels = ids[:, 0] % 2 if kind == "classifier" else ids.masked_fill(ids == 0, -100)
    return hf.BatchEncoding({"input_ids": ids, "attention_mask": ids.sign(), "labels": labels})


def plain(kind):
    model, (a, b, c, d) = build(kind), texts()
    model.get_submodule(KINDS[kind][2]).requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for rows in [a + b, c + d] * 2:
        optimizer.zero_grad()
        (loss := model(**collate(kind, rows)).loss).backward()
        optimizer.step()
    return model.state_dict(), loss.item(), model(**collate(kind, a + b + c + d)).loss.item()


def fit(model, kind, data=None, **options):
    data = [collate(kind, rows) for rows in texts()] if data is None else data
    options = {"epochs": 2, "validate": data, "device": "cpu", "progress": False} | options
    rules = [fl.Optimize("*", fl.SGD(0.05)), fl.Freeze(KINDS[kind][2])]
    return fl.fit(model, rules, data, **options)


def trained(rank, kind, is_opaque, accumulate):
    result = fit(model := build(kind, is_opaque), kind, accumulate=accumulate)
    return model.state_dict(), result.loss, result.scores["loss"]


@pytest.mark.parametrize("is_opaque", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_updates_and_validation_are_means_over_all_counted_labels(kind, is_opaque):
    torch.testing.assert_close(trained(0, kind, is_opaque, 2), plain(kind), rtol=1e-5, atol=1e-5)


def test_so_they_are_in_two_processes():
    for got in results(2, trained, "causal", False, 1):
        torch.testing.assert_close(got, plain("causal"), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("is_opaque", [False, True])
def test_a_batch_whose_only_label_is_shifted_away_is_left_out(is_opaque):
    data = [collate("causal", rows) for rows in texts()]
    empty = dict(data[0]) | {"labels": data[0]["labels"].clone()}
    empty["labels"][:, 1:] = -100
    ours, wanted = build("causal", is_opaque), build("causal", is_opaque)
    with pytest.warns(fl.FrostlineWarning, match="no label that the loss counts"):
        scores = fit(ours, "causal", [data[0], empty, data[1]]).scores
    assert scores == fit(wanted, "causal", data[:2]).scores and state(ours) == state(wanted)


def test_a_loader_of_mappings_resumes_exactly_and_verifies(tmp_path, cli):
    def run(**options):
        model = build("causal", is_opaque=True)
        model.model.layers[1].self_attn.attention_dropout = 0.2
        rows = [row for batch in texts() for row in batch]
        data = DataLoader(rows, 3, shuffle=True, collate_fn=lambda some: collate("causal", some))
        fit(model, "causal", data, accumulate=2, validate_every=2, **options)
        return state(model)

    run(out=tmp_path, steps=1)
    assert run(out=tmp_path, resume=True) == run()
    assert cli("verify", tmp_path).status == 0


def test_a_batch_weight_gets_the_loss_and_the_batch():
    seen = []

    def weigh(loss, batch):
        seen.append((loss.ndim, len(batch["labels"])))
        return 1

    fit(build("classifier"), "classifier", epochs=1, batch_weight=weigh)
    assert seen == [(0, len(batch)) for batch in LENGTHS] * 2


IDS = torch.ones(2, 3, dtype=torch.int64)
GOOD, UNLABELLED = {"input_ids": IDS, "labels": IDS}, {"input_ids": IDS}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": [GOOD, UNLABELLED]}, r"no loss for a batch of data .* input_ids \(batch 2 of"),
        ({"validate": [UNLABELLED]}, "no loss for a batch of validate"),
        ({"validate": [GOOD | {"labels": IDS * -100}]}, "validate have no label"),
        ({"data": [(IDS, IDS)]}, "without a loss, each batch must be a mapping .* got a tuple"),
        ({"data": GOOD, "validate": None}, "got a str. Give a list"),
        ({"validate": iter([GOOD])}, "validate must be a function"),
        ({"loss": max}, "validate must be a function"),
        ({"loss": max, "validate": None}, "leave out loss to use the model's own"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(fl.FrostlineError, match=message):
        fit(build("causal"), "causal", **options)


def without_labels_on_one_rank(rank):
    fit(build("causal"), "causal", [GOOD, UNLABELLED])


def test_a_batch_without_labels_stops_every_rank():
    assert all("no loss" in str(error) for error in on_ranks(2, without_labels_on_one_rank))

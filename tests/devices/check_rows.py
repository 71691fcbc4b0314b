"""Passes that leave rows out on an accelerator: their results, and how often they wait."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import frostline as fl
from tests.rows.support import batch_of, engine_of, lower_blocks, model_of, plain_twin
from tests.support import TRAIN_ALL, assert_near


def gradients(model):
    return torch.cat([p.grad.flatten().cpu() for p in model.parameters() if p.grad is not None])


CASES = {
    "classes": (("bert", "classify"), {}, 0),
    "causal": (("llama", "generate"), {}, 0),
    "last token, written attention": (("gpt2", "classify", 0.0, 32, "eager"), {}, 0),
    "already on the device": (("llama", "generate"), {"is_moved": True}, 1),
    "a learnt bias": (("mpnet", "tag"), {}, 1),
    "cached": (("bert", "tag"), {"cache": "memory"}, 1),
}


@pytest.fixture(params=CASES)
def case(request, device):
    """An engine after a pass, what the plain model gives, and the waits that a pass may take."""
    kind, options, waits = CASES[request.param]
    model, batch = model_of(*kind), batch_of(kind[1], left=kind[0] == "llama")
    twin = plain_twin(model, frozen := lower_blocks(model))
    (wanted := twin(**batch).loss).backward()
    if options.get("is_moved"):  # Each is a view of one tensor, as slices of a data set are.
        batch = dict(zip(batch, torch.stack(list(batch.values())).to(device), strict=True))
    engine = engine_of(model, frozen, device=device, cache=options.get("cache"))
    if "cache" in options:
        engine.loss(**batch)
    return engine, batch, wanted.detach(), gradients(twin), waits


def test_rows_give_the_plain_loss_and_gradients(case):
    engine, batch, wanted, wanted_gradients, _ = case
    engine.backward(loss := engine.loss(**batch))
    assert_near(loss.detach().cpu(), wanted, 1e-4)
    assert_near(gradients(engine.model), wanted_gradients, 1e-3)
    assert engine._executor.rows.report and not engine._executor.rows.refusal
    assert not engine._executor.features or engine._executor.features.hits == 4


def test_the_waits_of_an_update(case, counting):
    engine, batch, *_, waits = case
    with counting() as used:
        engine.backward(engine.loss(**batch))
        engine.step()
    assert used.waits() == waits


def test_accumulated_labels_are_counted_without_a_wait(device, counting):
    marks, model = [], model_of("llama", "generate", num_hidden_layers=1)

    def data():
        for seed in range(6):
            marks.append(used.waits())
            yield batch_of("generate", seed=seed)

    with counting() as used:
        fl.fit(model, [TRAIN_ALL], data(), steps=3, accumulate=2, progress=False)
    assert marks[4] - marks[2] == 1


class Rewriting(nn.Module):
    """Changes its labels after it has computed something from them."""

    def __init__(self, change):
        super().__init__()
        self.words, self.head, self.change = nn.Embedding(9, 4), nn.Linear(4, 9), change

    def forward(self, ids, labels):
        logits, old = self.head(self.words(ids)).flatten(0, 1), labels.flatten() + 0
        copy = labels.clone()
        self.change(labels), self.change(copy)
        losses = [F.cross_entropy(logits, each.flatten()) for each in (old, labels, copy)]
        return losses[0] + 2 * losses[1] + (4 * losses[2] if (copy < 0).any() else 0)


@pytest.mark.parametrize("is_moved", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda labels: labels[:, 1].fill_(-100),
        lambda labels: labels.data.masked_fill_(labels > 3, -100),
        lambda labels: torch.ops.aten.fill_.Scalar(labels.data[0], -100),
    ],
    ids=["view", "data", "operator"],
)
def test_the_host_follows_writes_to_the_batch(device, change, is_moved):
    model, ids = Rewriting(change), torch.arange(8).view(2, 4)
    wanted = model(ids, ids.clone()).detach()
    engine = fl.Engine(model, [TRAIN_ALL], device=device)
    loss = engine.loss(ids, ids.to(device if is_moved else "cpu", copy=True))
    assert_near(loss.detach().cpu(), wanted)
    assert engine._executor.rows.report and not engine._executor.rows.refusal

"""Batches that share an update give the update of one large batch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import frostline as fl
from frostline.errors import TrainingError
from tests.parallel.ranks import results

RULES = [fl.Optimize("*", fl.SGD(lr=1))]
CLASS_WEIGHTS = torch.tensor([0.1, 1.0, 5.0])


def flat(outputs, labels, **how):
    return F.cross_entropy(outputs.flatten(0, 1), labels.flatten(), **how)


def each(outputs, labels):
    return flat(outputs, labels, reduction="none")


LOSSES = {
    "tokens": flat,
    "classes last": lambda out, labels: F.cross_entropy(out.transpose(1, 2), labels),
    "shifted": lambda out, labels: flat(out[:, :-1], labels[:, 1:]),
    "another ignored label": lambda out, labels: flat(out, labels.clamp(min=0), ignore_index=0),
    "class weights": lambda out, labels: flat(out, labels, weight=CLASS_WEIGHTS),
    "smoothed and scaled": lambda out, labels: 2 * flat(out, labels, label_smoothing=0.1),
    "summed and divided": lambda out, labels: each(out, labels).sum() / (labels >= 0).sum(),
    "selected": lambda out, labels: each(out, labels)[labels.flatten() >= 0].mean(),
    "smoothed sum": lambda out, y: (
        flat(out, y, label_smoothing=0.1, reduction="sum") / (y >= 0).sum()
    ),
    "scaled mask": lambda out, y: (out[..., 0].square() * ((y >= 0) / (y >= 0).sum())).sum(),
    "mask by its mean": lambda out, y: (
        out[..., 0].abs() * (y >= 0) / (y >= 0).float().mean()
    ).mean(),
    "mean by a share": lambda out, y: each(out, y).mean() / (y >= 0).float().mean(),
    "stacked texts": lambda out, y: torch.stack(list(map(F.cross_entropy, out, y))).mean(),
    "summed texts": lambda out, y: sum(map(F.cross_entropy, out, y)) / len(y),
    "sum by rows": lambda out, y: each(out, y).sum() / len(y),
    "mean by column": lambda out, y: out.square().mean(0).sum() / 3,
    "two tasks": lambda out, y: torch.stack([flat(out, y), flat(out.flip(2), y)]).sum(),
    "regression": lambda out, labels: F.mse_loss(out[labels >= 0][:, 0], labels[labels >= 0] / 2),
}


def texts(*lengths):
    labels = torch.randint(3, (len(lengths), 8))
    labels[torch.arange(8) >= torch.tensor(lengths)[:, None]] = -100
    return torch.randn(len(lengths), 8, 4), labels


def fitted(loss, data, model, **options):
    options = {"steps": 1, "accumulate": len(data), "progress": False} | options
    return fl.fit(model, RULES, data, loss, **options).loss, model.state_dict()


def one_large_batch(loss, data, model):
    value = loss(model(torch.cat([x for x, _ in data])), torch.cat([y for _, y in data]))
    value.backward()
    return value.item(), {name: p.detach() - p.grad for name, p in model.named_parameters()}


@pytest.mark.parametrize("name", LOSSES)
def test_a_batch_counts_by_what_its_loss_is_the_mean_of(name):
    data, model = [texts(8, 7), texts(4), texts(3, 8, 5), texts(8)], nn.Linear(4, 3)
    wanted = one_large_batch(LOSSES[name], data, copy.deepcopy(model))
    torch.testing.assert_close(fitted(LOSSES[name], data, model), wanted, rtol=1e-5, atol=1e-6)


def test_a_penalty_on_the_weights_does_not_count():
    def loss_for(model):
        def loss(outputs, labels):
            by_text = each(outputs, labels).view_as(labels).sum(1) / (labels >= 0).sum(1)
            return by_text.mean() + model.weight.square().sum() / 10

        return loss

    data, model = [texts(8, 7), texts(2)], nn.Linear(4, 3)
    wanted = one_large_batch(loss_for(twin := copy.deepcopy(model)), data, twin)
    torch.testing.assert_close(fitted(loss_for(model), data, model), wanted, rtol=1e-5, atol=1e-6)


def shared_by_ranks(rank, run):
    torch.manual_seed(0)
    return run(flat, [texts(8, 7), texts(2), texts(3, 1), texts(0, 0)], nn.Linear(4, 3))


def two_each(loss, data, model):
    return fitted(loss, data, model, accumulate=2)


def test_across_ranks_too():
    for got in results(2, shared_by_ranks, two_each):
        torch.testing.assert_close(got, shared_by_ranks(0, one_large_batch), rtol=1e-5, atol=1e-6)


def test_a_first_input_that_is_not_the_samples_does_not_count():
    class Prompted(nn.Linear):
        def forward(self, prompts, x):
            return super().forward(x + prompts.mean(0))

    model, prompts = Prompted(4, 3), torch.randn(5, 4)
    data, twin = [(torch.randn(n, 4), torch.randint(3, (n,))) for n in (6, 1)], copy.deepcopy(model)
    twin.forward = lambda x: Prompted.forward(twin, prompts, x)
    got = fitted(F.cross_entropy, [((prompts, x), y) for x, y in data], model)
    torch.testing.assert_close(got, one_large_batch(F.cross_entropy, data, twin))


def test_a_loss_that_hides_its_count_gets_a_warning_and_can_be_told():
    def hidden(outputs, mask):
        return torch.dot(outputs.square().sum(2).flatten(), (mask / mask.sum()).flatten())

    data = [(x, (labels >= 0).float()) for x, labels in (texts(8, 7), texts(2))]
    data[1] = tuple(t[:, :4] for t in data[1])
    with pytest.warns(fl.FrostlineWarning, match="batch_weight=lambda outputs, targets"):
        fitted(hidden, data, nn.Linear(4, 3))
    data, model = [(x, (y >= 0).float()) for x, y in (texts(8, 7), texts(2, 1))], nn.Linear(4, 3)
    wanted = one_large_batch(hidden, data, copy.deepcopy(model))
    got = fitted(hidden, data, model, batch_weight=lambda outputs, mask: mask.sum())
    torch.testing.assert_close(got, wanted, rtol=1e-5, atol=1e-6)
    with pytest.raises(TrainingError, match="Return one number"):
        fitted(hidden, data, model, batch_weight=lambda outputs, mask: mask.sum(1))


def test_an_update_with_no_label_is_skipped():
    data, model = [texts(0, 0), texts(3, 4)], nn.Linear(4, 3)
    wanted = one_large_batch(flat, data[1:], copy.deepcopy(model))
    with pytest.warns(fl.FrostlineWarning, match="no label that the loss counts"):
        torch.testing.assert_close(fitted(flat, data, model, accumulate=1), wanted)

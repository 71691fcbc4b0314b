"""Rows are left out on several ranks too, although each rank leaves out others."""

import torch

from tests.architectures.comparing import assert_near
from tests.parallel.ranks import results
from tests.rows.support import batch_of, engine_of, model_of, with_lora

LENGTHS = (19, 7, 12), (8, 8)


def adapted():
    model = model_of("llama", "generate", width=128)
    model.activation_checkpointing_enable()
    return with_lora(model)


def trained(model):
    return {name: p.detach() for name, p in model.named_parameters() if "lora_" in name}


def two_updates(rank):
    engine = engine_of(adapted())
    for last in (False, True):
        engine.backward(engine.loss(**batch_of("generate", LENGTHS[rank])), last=last)
        engine.step()
    return trained(engine.model), engine.explain().data["rows"]["left_out"]


def test_two_ranks_make_plain_pytorchs_updates():
    (first, left_out), (second, _) = results(2, two_updates)
    start, plain = trained(adapted()), adapted()
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.05)
    for _ in range(2):
        for lengths in LENGTHS:
            (plain(**batch_of("generate", lengths)).loss / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    ours, wanted = ({n: end[n] - start[n] for n in start} for end in (first, trained(plain)))
    assert_near(ours, wanted, "the change of")
    assert all(torch.equal(first[name], second[name]) for name in first) and left_out["padding"]

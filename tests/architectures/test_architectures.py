"""A sample of transformers' architectures. `python -m tests.architectures.sweep` tries them all."""

import random

import pytest

from tests.architectures.building import kinds, tiny
from tests.architectures.comparing import Oracle
from tests.architectures.losses import LossOracle, heads_of

pytestmark = pytest.mark.filterwarnings("ignore:::transformers", "ignore:::torch")
CHOSEN = ["bert", "gpt2", "llama", "mixtral", "rwkv", "t5", "vit", "wav2vec2", "whisper"]
DRAWN = random.Random(1).sample([kind for kind in kinds() if kind not in CHOSEN], 6)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("kind", CHOSEN)
def test_a_half_frozen_model_trains_as_in_plain_pytorch(kind, checkpointing):
    Oracle(*tiny(kind), checkpointing).assert_that_frostline_agrees()


@pytest.mark.parametrize("kind", CHOSEN)
def test_its_own_loss_is_plain_pytorchs(kind):
    oracle = LossOracle(kind, heads_of(kind)[kind == "whisper"])
    oracle.assert_that_frostline_agrees()
    assert oracle.leaves_work_out or kind == "wav2vec2"


@pytest.mark.parametrize("kind", DRAWN)
def test_so_does_one_drawn_by_lot(kind):
    try:
        oracle = Oracle(*tiny(kind), checkpointing=False)
    except LookupError as cause:
        pytest.skip(f"{kind} cannot be made tiny: {cause}")
    oracle.assert_that_frostline_agrees()
    for head in heads_of(kind)[:1]:
        try:
            with_head = LossOracle(kind, head)
        except Exception as cause:
            pytest.skip(f"{kind} with a head does not run in plain PyTorch: {cause}")
        with_head.assert_that_frostline_agrees()

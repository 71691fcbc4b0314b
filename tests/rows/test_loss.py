"""`engine.loss` gives plain PyTorch's loss and gradients, with less work."""

import copy

import pytest
import torch
import transformers as hf
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import frostline as fl
from frostline.fast.rows import gating
from frostline.fast.rows import loss as sliced
from tests.architectures.comparing import assert_near
from tests.rows.support import (
    DECODERS,
    ENCODERS,
    LENGTHS,
    PREFIX,
    VOCABULARY,
    assert_same_loss,
    batch_of,
    engine_of,
    flops_of,
    lower_blocks,
    model_of,
    plain_twin,
    with_lora,
)
from tests.support import saved_bytes

pytestmark = pytest.mark.filterwarnings("ignore:::transformers", "ignore:::peft")
CASES = [(kind, task) for kind in ENCODERS for task in ("classify", "fill")]
CASES += [(kind, task) for kind in DECODERS for task in ("classify", "generate")]
CASES += [("bert", "tag"), ("llama", "tag")]


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize(("kind", "task"), CASES)
def test_padding_is_left_out_on_either_side(kind, task, left):
    model = model_of(kind, task, tie_word_embeddings=False)
    rows = assert_same_loss(model, batch_of(task, left=left), lower_blocks(model))
    assert rows["left_out"]["padding"] > 0 and not rows["needs_all_rows"]


@pytest.mark.parametrize("checkpointing", [None, False, True])
@pytest.mark.parametrize("kind", ["bert", "gpt2", "llama"])
def test_lora_also_under_either_kind_of_checkpointing(kind, checkpointing):
    task = "classify" if kind == "bert" else "generate"
    model = model_of(kind, task, width=128)
    if checkpointing is not None:
        model.activation_checkpointing_enable({"use_reentrant": checkpointing})
    rows = assert_same_loss(with_lora(model), batch_of(task))
    assert rows["flops_computed"] < 0.65 * rows["flops_as_written"] and rows["packed_bytes"] > 0


@pytest.mark.parametrize("kind", ["bert", "gpt2", "llama"])
def test_attention_that_is_written_out(kind):
    task = "classify" if kind == "bert" else "generate"
    rows = assert_same_loss(model_of(kind, task, attention="eager"), batch_of(task))
    assert rows["left_out"]["padding"] > 0 and not rows["needs_all_rows"]


def test_checkpointing_still_saves_memory():
    def saved(checkpointing):
        model = model_of("llama", "generate")
        if checkpointing:
            model.activation_checkpointing_enable()
        return saved_bytes(engine_of(with_lora(model)).loss, **batch_of("generate"))[0]

    assert saved(True) < saved(False) / 5


def test_a_large_gated_mlp_does_not_keep_its_activation(monkeypatch):
    model, batch = with_lora(model_of("llama", "generate")), batch_of("generate")
    usual = saved_bytes(engine_of(copy.deepcopy(model)).loss, **batch)[0]
    monkeypatch.setattr(gating, "_LEAST_VALUES", 0)
    gained = usual - saved_bytes(engine_of(copy.deepcopy(model)).loss, **batch)[0]
    read = sum(LENGTHS) - len(LENGTHS) - (len(LENGTHS) - 1) * PREFIX
    assert gained == (2 * read + 2 * len(LENGTHS)) * model.config.intermediate_size * 4
    assert_same_loss(model, batch)


def test_more_padding_costs_nothing():
    engine = engine_of(model_of("bert", "classify"))
    counts = {flops_of(lambda n=n: engine.loss(**batch_of("classify", extra=n))) for n in (0, 30)}
    assert len(counts) == 1


def test_a_shared_start_is_computed_once():
    model, batch = model_of("llama", "generate"), batch_of("generate")
    layer, seen = model.model.layers[1].mlp.up_proj, []

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.mm.default and args[1].data_ptr() == layer.weight.data_ptr():
                seen.append(len(args[0]))
            return func(*args, **kwargs or {})

    engine = engine_of(model)
    with Products():
        engine.loss(**batch)
    assert seen == [sum(LENGTHS) - len(LENGTHS) - (len(LENGTHS) - 1) * PREFIX]


@pytest.mark.parametrize("smoothing", [False, True])
def test_large_logits_are_made_in_slices(monkeypatch, smoothing):
    monkeypatch.setattr(sliced, "MOST_LOGITS", 16 * VOCABULARY)
    model, batch, sizes = model_of("llama", "generate"), batch_of("generate"), []
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    batch |= {"num_items_in_batch": torch.tensor(50)} if smoothing else {}

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            tensors = (t for t in tree_leaves(result) if isinstance(t, torch.Tensor) and t.is_cpu)
            sizes.extend(t.numel() for t in tensors if t.shape[-1:] == (VOCABULARY,))
            return result

    assert_same_loss(copy.deepcopy(model), batch)
    assert_same_loss(copy.deepcopy(model), batch, ["lm_head"])
    engine = engine_of(model, ["lm_head"])
    with Sizes():
        engine.backward(engine.loss(**batch))
    assert max(size for size in sizes if size != model.lm_head.weight.numel()) == 16 * VOCABULARY


def test_the_loss_can_be_differentiated_twice(monkeypatch):
    monkeypatch.setattr(sliced, "MOST_LOGITS", 16 * VOCABULARY)
    model, batch = with_lora(model_of("llama", "generate", width=128)), batch_of("generate")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)

    def curvature(model, loss):
        live = [parameter for parameter in model.parameters() if parameter.requires_grad]
        slope = sum(g.square().sum() for g in torch.autograd.grad(loss, live, create_graph=True))
        return dict(enumerate(torch.autograd.grad(slope, live)))

    with sdpa_kernel(SDPBackend.MATH):
        wanted = curvature(twin := plain_twin(model), twin(**batch).loss)
        assert_near(curvature(model, engine_of(model).loss(**batch)), wanted, "curvature")


@pytest.mark.parametrize("problem", ["regression", "multi_label_classification"])
def test_other_losses(problem):
    batch = batch_of("classify") | {"labels": torch.rand(len(LENGTHS), 3)}
    rows = assert_same_loss(model_of("bert", "classify", problem_type=problem), batch)
    assert rows["left_out"]["padding"] > 0


def test_a_vision_transformer_computes_one_row_of_its_last_block():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = hf.ViTConfig(**sizes, num_hidden_layers=2, image_size=32, patch_size=8)
    batch = {"pixel_values": torch.randn(3, 3, 32, 32), "labels": torch.tensor([0, 1, 1])}
    rows = assert_same_loss(hf.ViTForImageClassification(config), batch, ["vit.embeddings"])
    assert rows["left_out"]["unread"] > 0.3 * rows["flops_as_written"]


def test_a_batch_of_one_and_one_without_padding():
    for lengths in ((9,), (8, 8)):
        assert_same_loss(model_of("gpt2", "generate"), batch_of("generate", lengths))
        assert_same_loss(model_of("roberta", "classify"), batch_of("classify", lengths))


def test_a_batch_without_any_label_has_the_loss_that_pytorch_gives():
    batch = batch_of("generate")
    batch["labels"].fill_(-100)
    assert engine_of(model_of("llama", "generate")).loss(**batch).isnan()


def test_a_batch_that_lacks_labels_is_refused():
    batch = batch_of("classify")
    del batch["labels"]
    with pytest.raises(fl.FrostlineError, match="returned no loss"):
        engine_of(model_of("bert", "classify")).loss(**batch)


@pytest.mark.parametrize(("kind", "attention"), [("bert", "sdpa"), ("gpt2", "eager")])
def test_dropout_repeats_and_has_the_same_distribution(kind, attention):
    task = "classify" if kind == "bert" else "generate"
    model, batch = model_of(kind, task, 0.3, attention=attention), batch_of(task, (9, 7))
    twin, engine = plain_twin(model), engine_of(model)

    def losses(run, count):
        torch.manual_seed(1)
        with torch.no_grad():
            return torch.stack([run(**batch) for _ in range(count)])

    ours, plain = losses(engine.loss, 200), losses(lambda **batch: twin(**batch).loss, 200)
    assert torch.equal(ours[:3], losses(engine.loss, 3))
    assert abs(ours.mean() - plain.mean()) < 4 * plain.std() * (2 / 200) ** 0.5
    assert 0.8 < ours.std() / plain.std() < 1.25

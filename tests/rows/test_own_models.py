"""Models that mix tokens in their own way, or use PyTorch's rarer features, keep their meaning."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.architectures.comparing import assert_near
from tests.rows.support import (
    VOCABULARY,
    assert_same_loss,
    batch_of,
    engine_of,
    lower_blocks,
    model_of,
    plain_twin,
)

pytestmark = pytest.mark.filterwarnings("ignore:::transformers", "ignore:::torch")
WIDTH = 16


class Block(nn.Module):
    attend = staticmethod(F.scaled_dot_product_attention)

    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, mask):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = self.attend(q, k, v, mask[:, None, None].bool())
        return x + self.out(mixed.transpose(1, 2).flatten(2)).relu()


class Encoder(nn.Module):
    """Has `middle` between its two blocks, and `pool` before its head."""

    def __init__(self, middle=lambda self, x, mask: x, pool=lambda x, mask: x[:, 0]):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.first = nn.Embedding(VOCABULARY, WIDTH), Block()
        self.convolution, self.extra = nn.Conv1d(WIDTH, WIDTH, 3, padding=1), Block()
        self.last, self.head = Block(), nn.Linear(WIDTH, 3)
        self.middle, self.pool = middle, pool

    def forward(self, input_ids, attention_mask, labels):
        x = self.middle(self, self.first(self.embedding(input_ids), attention_mask), attention_mask)
        x = self.pool(self.last(x, attention_mask), attention_mask)
        return F.cross_entropy(self.head(x), labels)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def with_capacity(self, x, mask):
    chosen = x.flatten(0, 1).sum(1).topk(9).indices
    return x + torch.zeros_like(x).flatten(0, 1).index_fill(0, chosen, 1).view_as(x)


def written_through_a_view(self, x, mask):
    x = x * 1
    x[:, 0] += 1
    view = x[..., :4]
    x.mul_(2)
    return x + view.sum(-1, keepdim=True)


def with_a_mask_that_changes(self, x, mask):
    weights = mask.float()
    y = x * weights[..., None]
    weights.detach().numpy()[:, :2] = 0
    return y.detach() + x


def with_a_gradient_hook(self, x, mask):
    x.register_hook(lambda grad: grad + grad.mean())
    return x


def gelu(x):
    return x * torch.sigmoid(1.7 * x) + x.mean(1, keepdim=True)


MIDDLES = {
    "convolution": lambda self, x, mask: self.convolution(x.mT).mT,
    "running sum": lambda self, x, mask: x.cumsum(1).flip(1) / 9,
    "softmax over time": lambda self, x, mask: x.softmax(1),
    "batch statistics": lambda self, x, mask: x - x.mean((0, 1)),
    "shift": lambda self, x, mask: F.pad(x, (0, 0, -1, 1)) + x.roll(1, 0),
    "scrambling reshape": lambda self, x, mask: x.reshape(len(x), WIDTH, -1).mT,
    "branch": lambda self, x, mask: x if x.abs().max() > 1 else -x,
    "capacity": with_capacity,
    "view": written_through_a_view,
    "changing mask": with_a_mask_that_changes,
    "hook": with_a_gradient_hook,
    "function": lambda self, x, mask: Reversal.apply(x),
    "script": lambda self, x, mask: torch.jit.script(gelu)(x),
    "vmap": lambda self, x, mask: torch.vmap(lambda sample: sample - sample[-1])(x),
    "no_grad": lambda self, x, mask: x + torch.no_grad()(self.extra)(x, mask),
    "checkpoint": lambda self, x, mask: checkpoint(self.extra, x, mask, use_reentrant=False),
    "reentrant": lambda self, x, mask: checkpoint(self.extra, x, mask, use_reentrant=True),
}
MASKED_POOLS = {
    "mean": lambda x, mask: (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True),
    "expanded": lambda x, mask: torch.sum(x * mask.unsqueeze(-1).expand(x.size()).float(), 1),
    "last token": lambda x, mask: x[torch.arange(len(x)), mask.sum(1) - 1],
    "maximum": lambda x, mask: x.masked_fill(mask[..., None] == 0, -1e9).amax(1),
    "zeroed": lambda x, mask: x.masked_fill(mask[..., None] == 0, 0).sum(1),
}


@pytest.mark.parametrize("name", MIDDLES)
def test_what_is_between_two_blocks_keeps_its_meaning(name):
    assert_same_loss(Encoder(MIDDLES[name]), batch_of("classify"), ["embedding"])


@pytest.mark.parametrize("name", MASKED_POOLS)
def test_pooling_with_the_mask_leaves_padding_out(name):
    rows = assert_same_loss(Encoder(pool=MASKED_POOLS[name]), batch_of("classify"))
    assert rows["left_out"]["padding"] > 0 and not rows["needs_all_rows"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"pool": lambda x, mask: x.mean(1)}, "mean in the model"),
        ({"middle": lambda self, x, mask: self.convolution(x.transpose(1, 2)).mT}, "conv1d in"),
    ],
)
def test_explain_names_the_call_that_needs_the_padding(options, cause):
    assert_same_loss(Encoder(**options), batch := batch_of("classify"))
    text = " ".join(str(engine_of(Encoder(**options)).explain(**batch)).split())
    assert f"Every token, padding too, is read by {cause}" in text


@pytest.mark.parametrize("value", [-torch.inf, -1e9])
def test_attention_that_overwrites_hidden_scores(monkeypatch, value):
    def attend(q, k, v, mask):
        return (q @ k.transpose(-2, -1) / 3).masked_fill(mask == 0, value).softmax(-1) @ v

    monkeypatch.setattr(Block, "attend", staticmethod(attend))
    rows = assert_same_loss(Encoder(), batch_of("classify"))
    assert rows["left_out"]["padding"] > 0 and not rows["needs_all_rows"]


def test_explain_says_what_is_left_out():
    model = model_of("llama", "generate")
    text = " ".join(str(engine_of(model).explain(**batch_of("generate"))).split())
    assert all(cause in text for cause in ("padding", "without a label", "start that rows share"))


def test_a_users_hook_sees_every_row():
    model, batch, seen = model_of("bert", "classify"), batch_of("classify"), []
    model.bert.encoder.layer[1].register_forward_hook(lambda _, x, y: seen.append(y))
    plain_twin(model)(**batch)
    engine_of(model, lower_blocks(model)).loss(**batch)
    assert type(seen[1]) is torch.Tensor
    assert_near({"rows": seen[1]}, {"rows": seen[0]}, "the")


def test_a_routers_loss_counts_the_tokens_that_it_does_in_pytorch():
    options = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 1.0}
    assert_same_loss(model_of("mixtral", "generate", **options), batch_of("generate"))

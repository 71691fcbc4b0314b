"""Hold `engine.loss` of a half-frozen model with a head against plain PyTorch."""

import copy
import warnings

import numpy as np
import torch
import transformers as hf

import frostline as fl
from tests.architectures.building import lower_half, tiny, with_ties
from tests.architectures.comparing import assert_near, gradients_of

HEADS = (
    hf.AutoModelForCausalLM,
    hf.AutoModelForSeq2SeqLM,
    hf.AutoModelForSpeechSeq2Seq,
    hf.AutoModelForSequenceClassification,
    hf.AutoModelForImageClassification,
    hf.AutoModelForAudioClassification,
)
SHARED = 4


def heads_of(kind):
    return [head for head in HEADS if hf.CONFIG_MAPPING[kind] in head._model_mapping]


class LossOracle:
    """What plain PyTorch gives without dropout, for padding on the right and on the left."""

    def __init__(self, kind, head):
        self.start, batch = tiny(kind, head)
        # A head that is tied to the embeddings may in turn share its bias.
        self.frozen = with_ties(self.start, with_ties(self.start, lower_half(self.start)))
        for module in self.start.modules():
            rates = [key for key, v in vars(module).items() if type(v) is float and _is_rate(key)]
            vars(module).update(dict.fromkeys(rates, 0.0))
        self.batches = [_labelled(batch, head, left) for left in (False, True)]
        self.batches = self.batches[: 1 + ("attention_mask" in batch)]
        first, second = (_loss(self._plain(), self.batches[0], seed) for seed in (0, 1))
        self.start.train(torch.equal(first, second))
        self.wanted, self.leaves_work_out = [], False
        for batch in self.batches:
            loss = _loss(plain := self._plain(), batch)
            loss.backward()
            self.wanted.append((loss, gradients := gradients_of(plain)))
            if not all(t.isfinite().all() for t in (loss, *gradients.values())):
                raise LookupError("plain PyTorch gives values that are not finite")

    def assert_that_frostline_agrees(self, fast=True):
        model = copy.deepcopy(self.start)
        for batch, (wanted, gradients) in zip(self.batches, self.wanted, strict=True):
            with warnings.catch_warnings():
                warnings.filterwarnings(
                    "ignore", ".*(gradient|evaluation mode)", fl.FrostlineWarning
                )
                rules = [fl.Freeze(*self.frozen) if self.frozen else []]
                engine = fl.Engine(model, [*rules, fl.Optimize("*", fl.SGD(lr=0.1))], fast=fast)
                loss = _loss(engine.train(self.start.training).loss, batch)
                assert_near({"loss": loss}, {"loss": wanted}, "the")
                engine.backward(loss)
                assert_near(gradients_of(model), gradients, "engine.loss: gradient of")
                rows = engine.explain().data["rows"]
                self.leaves_work_out |= bool(rows and rows["left_out"])
                engine.close()

    def is_ill_conditioned(self):
        """Whether plain PyTorch itself is further than the tolerance from its float64 result."""
        batch = {k: t.double() if t.is_floating_point() else t for k, t in self.batches[0].items()}
        _loss(wide := self._plain().double(), batch).backward()
        try:
            assert_near(self.wanted[0][1], gradients_of(wide), "gradient")
        except AssertionError:
            return True
        return False

    def _plain(self):
        plain = copy.deepcopy(self.start)
        for name in self.frozen:
            plain.get_submodule(name).requires_grad_(False).eval()
        return plain


def _is_rate(key):
    return key == "p" or "drop" in key


def _loss(run, batch, seed=0):
    torch.manual_seed(seed)
    np.random.seed(seed)
    output = run(**copy.deepcopy(batch))
    return getattr(output, "loss", output)


def _labelled(batch, head, left):
    """The texts start alike, and only the end of each has labels."""
    batch = copy.deepcopy(batch)
    if "input_ids" in batch:
        batch["input_ids"][:, :SHARED] = batch["input_ids"][0, :SHARED]
    if left and "attention_mask" in batch:
        for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True):
            missing = int((mask == 0).sum())
            ids[:], mask[:] = ids.roll(missing), mask.roll(missing)
    if head.__name__.endswith("Classification"):
        return batch | {"labels": torch.tensor([0, 1])}
    if "decoder_input_ids" in batch:
        labels = batch["decoder_input_ids"].clone()
        labels[1, -2:] = -100
        return batch | {"labels": labels}
    mask = batch.get("attention_mask", torch.ones_like(batch["input_ids"]))
    is_answer = (mask.cumsum(1) > SHARED + 1) & (mask == 1)
    return batch | {"labels": batch["input_ids"].where(is_answer, -100)}

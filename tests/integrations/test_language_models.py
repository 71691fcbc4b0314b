"""TRL's trainers under the callback, and the pitfalls of adapters and of precision."""

import copy
import gc
from contextlib import nullcontext

import peft
import pytest
import torch
import transformers as hf
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers

import frostline as fl
from frostline.integrations.transformers import FreezeCallback
from tests.support import changed, saved_bytes, state

WORDS = ["<end>", *"abcdefg"]
TEXTS = {"text": ["a b c d", "b c d e f", "g a", "c c d a"]}
PAIRS = {"prompt": ["a b", "c d"], "chosen": [" c d", " e"], "rejected": [" g", " a a"]}
BATCHES = [{"input_ids": ids, "labels": ids} for ids in torch.arange(48).reshape(4, 2, 6) % 7]


@pytest.fixture(autouse=True)
def _quick_and_here(monkeypatch, tmp_path):
    monkeypatch.setattr(gc, "collect", lambda *_: 0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def llama(seed=0, **options):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    ids = {"vocab_size": len(WORDS), "bos_token_id": None, "eos_token_id": 0, "pad_token_id": 0}
    config = hf.LlamaConfig(num_hidden_layers=2, attention_bias=True, **sizes, **ids)
    return hf.AutoModelForCausalLM.from_config(config, **options)


def tokenizer():
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<end>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<end>")


def trainer_of(kind, *callbacks, lora=(), seed=0, **options):
    settings = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True}
    settings |= {"max_steps": 4, "save_strategy": "no", "per_device_train_batch_size": 2}
    settings |= {"learning_rate": 0.01, "dataloader_pin_memory": False}
    return getattr(trl, f"{kind}Trainer")(
        llama(seed),
        args=getattr(trl, f"{kind}Config")("saved", **settings | options),
        train_dataset=Dataset.from_dict(TEXTS if kind == "SFT" else PAIRS),
        processing_class=tokenizer(),
        peft_config=peft.LoraConfig(r=2, task_type="CAUSAL_LM", **dict(lora)),
        callbacks=list(callbacks),
    )


def test_sft_trains_as_without_the_callback_and_resumes_only_on_its_base(cli):
    plain = trainer_of("SFT")
    kept_by_plain = saved_bytes(plain.train)[0]
    saving = {"save_strategy": "steps", "save_steps": 2}
    ours = trainer_of("SFT", FreezeCallback(ledger="run"), **saving)
    assert ours.args.gradient_checkpointing
    assert saved_bytes(ours.train)[0] <= kept_by_plain
    assert state(ours.model) == state(plain.model)

    other_base = trainer_of("SFT", FreezeCallback(ledger="run"), seed=1, **saving)
    with pytest.raises(fl.FrostlineError, match="same base model"):
        other_base.train("saved/checkpoint-2")
    resumed = trainer_of("SFT", FreezeCallback(ledger="run"), **saving)
    resumed.train("saved/checkpoint-2")
    assert state(resumed.model) == state(plain.model)
    verdict = cli("verify", "run", "--json").data
    assert verdict["ok"] and verdict["finished"] and verdict["resumed"] == 1
    assert (verdict["frozen_throughout"], verdict["moved"]) == (len(llama().state_dict()), 8)


def test_embedding_noise_in_an_adapters_base_is_named_and_the_remedy_keeps_it():
    def trained(*callbacks):
        (trainer := trainer_of("SFT", *callbacks, neftune_noise_alpha=15, max_steps=2)).train()
        return state(trainer.model)

    with pytest.warns(fl.FrostlineWarning, match=r"embed_tokens.*noise.*dropout=True"):
        quiet = trained(FreezeCallback(ledger="run"))
    assert quiet != trained() == trained(FreezeCallback(fl.Freeze("*.embed_tokens", dropout=True)))


def test_the_reference_of_dpo_is_the_untouched_base_at_every_step(cli):
    ids, same = BATCHES[0]["input_ids"], []
    wanted = llama().eval()(ids).logits

    class Compare(hf.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            with torch.no_grad(), model.disable_adapter():
                same.append(torch.equal(model(ids).logits, wanted))

    lora = {"modules_to_save": ["lm_head"]}
    plain, ours = (
        trainer_of("DPO", Compare(), *callbacks, lora=lora, max_steps=2)
        for callbacks in ((), [FreezeCallback(ledger="run")])
    )
    before = state(ours.model)
    plain.train()
    ours.train()
    assert same == [True] * 4
    assert changed(ours.model, before) and state(ours.model) == state(plain.model)
    verdict = cli("verify", "run", "--json").data
    assert verdict["ok"] and verdict["finished"] and not verdict["frozen_for_a_time"]


@pytest.mark.filterwarnings("ignore:Careful, disabling adapter layers")
@pytest.mark.parametrize("what", ["bias", "norm"])
def test_a_reference_with_layers_that_train_is_refused(what):
    lora = {"bias": "all"} if what == "bias" else {}
    trainer = trainer_of("DPO", FreezeCallback(ledger="run"), lora=lora)
    trainer.model.base_model.model.model.norm.requires_grad_(what == "norm")
    before = state(trainer.model)
    with pytest.raises(fl.FrostlineError, match=f"adapters off, but .*{what}.* trains too"):
        trainer.train()
    assert state(trainer.model) == before


def test_embedding_noise_under_fit_is_named_and_the_remedy_keeps_it():
    def trained(alpha, *rules):
        model = peft.get_peft_model(llama(), peft.LoraConfig(r=2))
        hf.integrations.neftune.activate_neftune(model, alpha)
        fl.fit(model, [fl.Optimize("*", fl.SGD(0.1)), *rules], BATCHES, steps=1, progress=False)
        return state(model)

    with pytest.warns(fl.FrostlineWarning, match=r"embed_tokens.*noise.*dropout=True"):
        trained(15)
    keep = fl.Freeze("*.embed_tokens", dropout=True)
    assert trained(15, keep) != trained(0, keep)


def test_float16_adapters_train_and_resume_to_the_same_bytes():
    def trained(out, steps, resume=False):
        base, lora = llama(dtype=torch.float16), peft.LoraConfig(r=2)
        model = peft.get_peft_model(base, lora, autocast_adapter_dtype=False)
        assert {p.dtype for p in model.parameters()} == {torch.float16}
        before, rules = state(model), [fl.Optimize("*", fl.AdamW(1e-3)), fl.LossScale(64)]
        fl.fit(model, rules, BATCHES, steps=steps, out=out, resume=resume, progress=False)
        assert changed(model, before) == {name for name in before if "lora_" in name}
        return state(model)

    trained("parts", 2)
    assert trained("parts", 4, resume=True) == trained("whole", 4)


def test_rotary_frequencies_keep_their_bits_and_a_rounded_table_is_named():
    def table(model, *rules):
        fl.fit(model, [fl.Optimize("*", fl.SGD(0.1)), *rules], BATCHES, steps=1, progress=False)
        return model.model.rotary_emb.inv_freq.float().numpy().tobytes()

    wanted = llama().model.rotary_emb.inv_freq.numpy().tobytes()
    assert table(llama(), fl.Autocast("bfloat16")) == wanted
    assert table(llama(dtype=torch.bfloat16)) == wanted
    for cast in (llama().bfloat16(), llama().half().float()):
        with pytest.warns(fl.FrostlineWarning, match=r"rotary_emb\.inv_freq.*rounded"):
            assert table(cast) != wanted
    trainer = trainer_of("SFT", FreezeCallback(ledger="run"), max_steps=1)
    trainer.model.half().float()
    with pytest.warns(fl.FrostlineWarning, match="rotary frequencies"):
        trainer.train()


def test_under_autocast_a_reference_pass_leaves_no_stale_cast():
    model = peft.get_peft_model(llama(), peft.LoraConfig(r=2, init_lora_weights=False))
    twin, rules = copy.deepcopy(model), [fl.Optimize("*", fl.SGD(1.0)), fl.Autocast("bfloat16")]
    engine, other = fl.Engine(model, rules), fl.Engine(twin, rules)
    for batch in BATCHES[:3]:
        other.backward(other.loss(**batch))
        other.step()
        with torch.autocast("cpu", torch.bfloat16):  # PyTorch keeps its casts until this ends.
            with torch.no_grad():
                engine.loss(**batch)
            engine.backward(engine.loss(**batch))
        assert all(p.grad is not None for p in model.parameters() if p.requires_grad)
        engine.step()
    assert state(model) == state(twin)


def test_an_autocast_block_around_several_updates_sees_the_current_weights():
    model = peft.get_peft_model(llama(), peft.LoraConfig(r=2, init_lora_weights=False))
    twin, rules = copy.deepcopy(model), [fl.Optimize("*", fl.SGD(1.0)), fl.Autocast("bfloat16")]
    for one, is_inside in ((model, True), (twin, False)):
        engine = fl.Engine(one, rules)
        with torch.autocast("cpu", torch.bfloat16) if is_inside else nullcontext():
            for batch in BATCHES:
                engine.backward(engine.loss(**batch))
                engine.step()
    assert state(model) == state(twin)


def test_an_engine_names_a_rounded_rotary_table_and_refuses_a_reference_that_trains():
    with pytest.warns(fl.FrostlineWarning, match="rotary"):
        fl.Engine(llama().bfloat16(), fl.Optimize("*", fl.SGD(1.0)))
    model = peft.get_peft_model(llama(), peft.LoraConfig(r=2))
    model.base_model.model.model.norm.requires_grad_(True)
    engine = fl.Engine(model, fl.Optimize("*", fl.SGD(1.0)))
    with pytest.raises(fl.FrostlineError, match="adapters off"), model.disable_adapter():
        engine(BATCHES[0]["input_ids"])

"""`fit`, the commands and the callbacks on a sharded model. The two ranks are started once."""

import json
import os
import shutil
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import init_device_mesh

import frostline as fl
from frostline.cli.train import train
from frostline.data.shapes import draw_set
from frostline.run.config import TrainConfig
from frostline.sources.darknet.weights import save_weights
from frostline.tensors import deferred
from tests.parallel.ranks import Shared, results
from tests.parallel.test_sharding import assert_close, outcome, whole
from tests.parallel.trainer_fsdp import by_hand, by_trainer
from tests.run.test_resuming import DATA, RULES, model
from tests.support import TINY_CFG, scramble

STEADY = [
    fl.Optimize("*", fl.SGD(lr=0.05, momentum=0.9)),
    *RULES[1:],
    fl.Freeze(fl.role("statistic")),
]
CHATS = ("train.batch=3", "train.epochs=1", "data.split=0.25")


def fitted(out, steps, ranks, shard=True):
    network = model()
    network.flat[1].p = 0
    options = {"progress": False, "device": "cpu", "checkpoint_every": 3, "resume": True}
    data, loss = DATA["loader"](), torch.nn.functional.cross_entropy
    fl.fit(
        network,
        STEADY,
        data,
        loss,
        steps=steps,
        accumulate=4 // ranks,
        out=out,
        shard=shard,
        **options,
    )


def command(net, out, shard=True, **options):
    config = TrainConfig(net=Path(net), out=Path(out), device="cpu", shard=shard, **options)
    with mock.patch("frostline.recipes.generation._NEW_TOKENS_IN_REPORT", 2):
        return train(config).data


def chats(out, *settings, **options):
    return command("hf:base", out, data=Path("chats.jsonl"), settings=CHATS + settings, **options)


def detector(out, **options):
    files = {"data": Path("set/shapes.data"), "weights": Path("tiny.weights")}
    return command("tiny.cfg", out, **files, **options)


def blocks_read_at_once():
    """Train, and return how many blocks had their matrices in memory whenever one was sharded."""
    counts, models = [], []

    def shard(unit, **options):
        layers = models[0].model.layers
        weights = (layer.mlp.up_proj.base_layer.weight for layer in layers)
        counts.append(sum(type(weight) is torch.nn.Parameter for weight in weights))
        return fully_shard(unit, **options)

    def blocks(model):
        models.append(model)
        return fl.blocks(model)

    with (
        mock.patch("torch.distributed.fsdp.fully_shard", shard),
        mock.patch("frostline.engine.distributed.fsdp_units.blocks", blocks),
    ):
        chats("lora")
    return counts


def generated(rank):
    """Rank 0 generates while the other waits in the engine. After that, all do so together."""
    import transformers as hf

    def answer(model, length):
        start = torch.tensor([[3, 4]])
        return model.generate(start, max_new_tokens=length, do_sample=False)[0].tolist()

    network = hf.AutoModelForCausalLM.from_pretrained("base", dtype="float32")
    wanted = answer(network, 3)
    engine = fl.Engine(network, [fl.Optimize("*", fl.SGD(lr=0.1)), fl.EMA()], shard=True)
    alone, twin = None if rank else answer(network, 3), engine.averaged()
    engine.close()
    return wanted, alone, answer(twin, 3), answer(network, 3 - 2 * rank)


def with_lightning(rank):
    from lightning.pytorch.callbacks import LambdaCallback
    from lightning.pytorch.strategies import ModelParallelStrategy

    from tests.integrations import test_lightning as theirs

    class Sharded(theirs.Classifier):
        def configure_model(self):
            for part in (self.backbone, self.head):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def run(ledger, *more, since=2, **options):
        callback = theirs.FreezeCallback(fl.Freeze("backbone", since=since, until=7), ledger=ledger)
        strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
        options |= {"strategy": strategy, "devices": 2, "use_distributed_sampler": False}
        theirs.fit(network := Sharded(), callback, *more, **options)
        return whole(network)

    def tamper(trainer, network, *_):
        network.backbone.reshard()
        if rank == 1 and trainer.global_step == 3:
            network.backbone[0].weight.detach().to_local().add_(1)

    saving = theirs.ModelCheckpoint("saved", "{step}", every_n_epochs=1, save_top_k=-1)
    at_once = run(None, saving, since=0)
    assert_close(run(None, since=0, resume="saved/step=4.ckpt"), at_once, 0)
    wanted = theirs.oracle(lambda step: 2 <= step < 7)[0].state_dict()
    return (
        run("lightning"),
        wanted,
        outcome(run, "breach", LambdaCallback(on_train_batch_end=tamper)),
    )


def with_trainer():
    """This shards as transformers' loader does."""
    from tests.integrations import test_transformers as theirs

    def run(ledger, **options):
        network, mesh = theirs.Classifier(), init_device_mesh("cpu", (2,))
        fully_shard(network.backbone[0], mesh=mesh, **options)
        fully_shard(network, mesh=mesh)
        network.is_distributed_loading_by_transformers = True
        callback = theirs.FreezeCallback(fl.Freeze("backbone", until=5), ledger=ledger)
        trainer = theirs.make_trainer("unused", network, callback, eval_strategy="no")
        trainer.get_train_dataloader = lambda: torch.utils.data.DataLoader(theirs.SAMPLES, 4)
        trainer.train()
        return whole(network)

    run(None, mp_policy=MixedPrecisionPolicy(torch.float64, output_dtype=torch.float32))
    got, wanted = run("trainer"), theirs.oracle(lambda step: step < 5)
    return got, {
        n: torch.frombuffer(wanted[n], dtype=t.dtype).view(t.shape) for n, t in got.items()
    }


def everything(rank, folder):
    os.chdir(folder)
    found = Shared()
    found.run("whole", fitted, "whole", 9, 2)
    found.run("resumed", fitted, "resumed", 5, 2)
    if not rank:
        shutil.copytree("resumed", "to-one")
    found.run("resumed", fitted, "resumed", 9, 2)
    found.run("from one", fitted, "from-one", 9, 2)
    found.run("generated", generated, rank)
    found.run("detector", detector, "detector")
    found.run("lora", blocks_read_at_once)
    with mock.patch("frostline.recipes.generation._SAMPLES_IN_REPORT", 0):
        found.run("lora resumed", lambda: chats("lora-resumed", steps=2))
        found.run("lora resumed", lambda: chats("lora-resumed", resume=True))
        found.run("full", lambda: chats("full", "adapter=false", steps=2))
    os.environ |= {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": "2", "GROUP_RANK": "0"}
    os.environ["TORCHELASTIC_RUN_ID"] = "test"
    warnings.simplefilter("ignore")
    found.run("lightning", with_lightning, rank)
    found.run("trainer", with_trainer)
    found.run("by trainer", lambda: [by_trainer("by-trainer", at, lora=True) for at in (None, 2)])
    dist.barrier()
    return found


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    import transformers as hf

    from tests.recipes.language import save_model, write_chats

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("sharded"))
        save_model(tie_word_embeddings=True)
        hf.AutoModelForCausalLM.from_pretrained("base", dtype="bfloat16").save_pretrained("base")
        write_chats()
        Path("tiny.cfg").write_text(TINY_CFG.replace("subdivisions=2", "subdivisions=1"))
        save_weights(scramble(fl.load("tiny.cfg")), Path("tiny.weights"), steps=0)
        draw_set(Path("set"), ["disc", "cross"], train=6, valid=3, seed=0)
        fitted("from-one", 4, 1)
        fitted("alone", 9, 1)
        chats("lora-alone", shard=False)
    return folder, results(2, everything, folder)


@pytest.fixture
def ranks(started, monkeypatch):
    monkeypatch.chdir(started[0])
    return started[1]


def final(run):
    return load_file(f"{run}/final.safetensors")


def lines(run, name="ledger.jsonl"):
    return [json.loads(line) for line in Path(run, name).read_text().splitlines()]


def test_fit_agrees_with_one_process_and_resumes_on_any_number(ranks, cli):
    fitted("to-one", 9, 1)
    assert (
        Path("resumed/final.safetensors").read_bytes()
        == Path("whole/final.safetensors").read_bytes()
    )
    for run in ("whole", "from-one", "to-one"):
        assert_close(final(run), final("alone"), 1e-5)
        assert cli("verify", run, "--json").data["finished"]
    assert_close(*(load_file(f"{run}/average.safetensors") for run in ("whole", "alone")), 1e-5)
    assert (
        cli("report", "whole").status == cli("export", "whole", "--out=a.safetensors").status == 0
    )
    assert_close(load_file("a.safetensors"), final("whole"), 0)


@pytest.mark.parametrize(("ours", "theirs"), [("whole", "alone"), ("lora", "lora-alone")])
def test_the_ledger_has_the_digests_of_one_process(ranks, ours, theirs):
    first, other = lines(ours)[0], lines(theirs)[0]
    assert (first["frozen"], first["free"]) == (other["frozen"], other["free"])
    records = (json.loads(Path(run, "run.json").read_text()) for run in (ours, theirs))
    assert len({json.dumps([record["layers"], record["plan"]]) for record in records}) == 1


def test_one_rank_can_generate_alone(ranks):
    wanted, *others = ranks[0]["generated"]
    assert others == [wanted] * 3
    assert ranks[1]["generated"][2:] == (wanted, wanted[:3])


def test_a_darknet_network(ranks, cli):
    detector("detector-alone", shard=False)
    ours, theirs = (
        fl.load("tiny.cfg", f"{run}/final.weights") for run in ("detector", "detector-alone")
    )
    assert_close(ours.state_dict(), theirs.state_dict(), 1e-5)
    assert cli("verify", "detector").status == 0


def test_an_adapter_trains_on_a_base_that_is_read_a_block_at_a_time(ranks, cli):
    assert ranks[0]["lora"] == ranks[1]["lora"] == [1, 1, 0]
    assert_close(final("lora"), final("lora-alone"), 1e-4)
    assert_close(final("lora-resumed"), final("lora"), 0)
    assert cli("verify", "lora", "--base=hf:base").status == 0
    answers = (
        cli("predict", run, "--text=1 red", "--new-tokens=3", "--json")
        for run in ("lora", "lora-alone")
    )
    assert next(answers).data == next(answers).data != None  # noqa: E711
    assert json.loads(Path("lora/samples.json").read_text())


@pytest.mark.parametrize(
    ("run", "kind"), [("lora", "adapter"), ("lora", "native"), ("full", "native")]
)
def test_an_export_that_reads_a_tensor_at_a_time_is_the_usual_one(ranks, cli, run, kind):
    with mock.patch.object(deferred, "_with_source", wraps=deferred._with_source) as made:
        assert cli("export", run, "--format", kind, "--out", f"{run}-{kind}").status == 0
    assert made.called
    with mock.patch(
        "frostline.sources.hf.TransformersSource.defers",
        property(lambda _: False, lambda *_: None),
    ):
        assert cli("export", run, "--format", kind, "--out", f"{run}-{kind}-usual").status == 0
    for file in Path(f"{run}-{kind}-usual").iterdir():
        ours = Path(f"{run}-{kind}", file.name)
        if file.suffix == ".safetensors":
            assert_close(load_file(ours), load_file(file), 0)
        elif file.suffix == ".json":
            assert ours.read_text() == file.read_text()


def test_a_large_export_is_read_and_written_a_block_at_a_time(ranks, cli):
    import transformers as hf

    assert cli("export", "lora", "--format=native", "--out=one").status == 0
    with mock.patch("frostline.sources.hf_deferred._BYTES_IN_FILE", 1):
        assert cli("export", "lora", "--format=native", "--out=parts").status == 0
    files = [load_file(file) for file in sorted(Path("parts").glob("*.safetensors"))]
    layers = [{name.split(".")[2] for name in file if ".layers." in name} for file in files]
    assert layers == [set(), {"0"}, {"1"}]
    assert len({file.stat().st_mode for file in Path("parts").iterdir()}) == 1
    assert_close(
        {n: t for file in files for n, t in file.items()}, load_file("one/model.safetensors"), 0
    )
    loaded = (hf.AutoModelForCausalLM.from_pretrained(folder) for folder in ("parts", "one"))
    assert_close(*(network.state_dict() for network in loaded), 0)


@pytest.mark.parametrize("library", ["lightning", "trainer"])
def test_the_callbacks_keep_their_rules_and_a_ledger(ranks, cli, library):
    from frostline.tensors.digests import digest

    got, wanted, *_ = ranks[0][library]
    assert_close(got, wanted, 1e-5)
    end = lines(library)[-1]
    assert end["frozen"] | end["free"] == {name: digest(tensor) for name, tensor in got.items()}
    verdict = cli("verify", library, "--json").data
    assert verdict["ok"] and verdict["frozen_for_a_time"] == 7


def test_a_model_that_the_trainer_shards_resumes_before_a_thaw(ranks, cli):
    got, resumed = ranks[0]["by trainer"]
    assert_close(got, by_hand(lora=True), 1e-5)
    assert_close(resumed, got, 0)
    assert cli("verify", "by-trainer/ledger").status == 0


def test_a_write_to_one_ranks_shard_stops_a_callback_on_all(ranks, cli):
    assert all("backbone.0.weight changed while frozen" in rank["lightning"][2] for rank in ranks)
    assert "BREACH" in cli("verify", "breach").out

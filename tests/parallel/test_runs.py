"""`fit` and the command in several processes."""

import json
import os
import random
import signal
import socket
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.launcher import LaunchConfig, elastic_launch
from torch.utils.data import DataLoader, DistributedSampler

import frostline as fl
from frostline.cli.app import main
from frostline.cli.train import train
from frostline.data.shapes import draw_set
from frostline.run.config import TrainConfig
from frostline.sources.darknet.tasks import Detector
from frostline.tasks.mean_ap import DetectionTally
from scripts.kill_and_resume import Commands, check_kills
from tests.parallel.ranks import Forked, on_ranks, results
from tests.run.test_resuming import DATA, fit, metrics
from tests.support import TRAIN_ALL, assert_near, batches, net

STEADY = [TRAIN_ALL, fl.Freeze(fl.role("statistic")), fl.Freeze("stem", until=7)]


def same_batches(rank, kind, accumulate, out=None, steps=20):
    torch.manual_seed(0)
    model = net()
    model.body.append(fl.DropBlock(2, 0.3, ramp_steps=10))
    fit(out, steps, DATA[kind](), STEADY, model, accumulate=accumulate, resume=bool(out))
    return model.state_dict()


@pytest.mark.parametrize(("kind", "world_size"), [("loader", 2), ("loader", 4), ("stream", 2)])
def test_the_same_samples_and_augmentation_for_any_number_of_processes(kind, world_size):
    """An epoch has five batches, so some ranks have none in its last update."""
    alone = same_batches(0, kind, 4)
    for got in results(world_size, same_batches, kind, 4 // world_size):
        torch.testing.assert_close(got, alone, rtol=0, atol=1e-5)


def test_resuming_with_another_number_of_processes(tmp_path, cli):
    same_batches(0, "loader", 4, tmp_path, 5)
    results(2, same_batches, "loader", 2, tmp_path, 12)
    got = same_batches(0, "loader", 4, tmp_path)
    torch.testing.assert_close(got, same_batches(0, "loader", 4), rtol=0, atol=1e-5)
    assert [line["images"] for line in metrics(tmp_path)] == [12, 1] * 10
    assert cli("verify", tmp_path).status == 0


def stopped_by_one(rank, folder):
    def loss(output, target):
        if rank:
            os.kill(os.getpid(), signal.SIGTERM)
        return F.cross_entropy(output, target)

    out = folder / str(rank)
    with pytest.raises(SystemExit):
        fit(out, loss=loss)
    fit(out, 5)
    return fit(out)[1], fit(None, resume=False)[1]


def test_a_signal_to_one_rank_stops_all_and_they_resume_exactly_from_rank_0s_disk(tmp_path):
    (resumed, whole), theirs = results(2, stopped_by_one, tmp_path)
    assert resumed == whole == theirs[0]
    assert [path.name for path in tmp_path.iterdir()] == ["0"]


def sampled(rank):
    seen, samples = [], [(x[0], number) for number, (x, _) in enumerate(batches(7))]

    def loss(output, target):
        seen.extend(target.tolist())
        return output.mean()

    data = DataLoader(samples, 2, sampler=DistributedSampler(samples, 2, rank))
    fit(None, None, data, STEADY, net(), loss, epochs=1, resume=False)
    return seen


def test_a_distributed_sampler_is_not_shared_out_twice():
    assert sorted(sum(results(2, sampled), [])) == list(range(7))  # noqa: RUF017


def poisoned(rank, out):
    data = batches(6)
    data[3][0][0] = torch.nan
    fit(out, data=data, accumulate=1)


def test_errors_reach_every_rank(tmp_path):
    for error in on_ranks(2, poisoned, tmp_path / "run"):
        assert "nan in update 2, on batch 4 of pass 1" in str(error)
    (tmp_path / "taken").write_text("")
    for error in on_ranks(2, poisoned, tmp_path / "taken"):
        assert "is a file, not a folder" in str(error)


def command(rank, request, out):
    with (
        mock.patch.object(
            Detector, "measure", autospec=True, side_effect=Detector.measure
        ) as looks,
        mock.patch.object(
            DetectionTally, "add", autospec=True, side_effect=DetectionTally.add
        ) as adds,
    ):
        facts = train(replace(request, out=out, device="cpu")).data
    looked = sum(len(call.args[1]) for call in looks.call_args_list)
    return facts | {
        "looked": looked,
        "counted": [call.args[2].tolist() for call in adds.call_args_list],
    }


def test_a_detector_shares_its_images_and_scores_each_once(tiny, tmp_path):
    data = draw_set(tmp_path / "more", ["disc", "cross"], train=6, valid=19, seed=0)
    text = tiny.cfg.read_text().replace("subdivisions=2", "subdivisions=1")
    tiny.cfg.write_text(text.replace("max_batches=6", "max_batches=30"))
    request = TrainConfig(net=tiny.cfg, data=data, weights=tiny.weights)
    alone, shared = (
        command(0, request, tmp_path / "1"),
        results(2, command, request, tmp_path / "2"),
    )
    ours, theirs = (fl.load(tiny.cfg, run["weights"]).state_dict() for run in (alone, shared[0]))
    assert_near(ours["3.conv.weight"], theirs["3.conv.weight"])
    assert [run["looked"] for run in (alone, *shared)] == [19, 11, 8]
    assert alone["counted"] == shared[0]["counted"] == shared[1]["counted"]


def command_line(words):
    with pytest.raises(SystemExit) as ended:
        main([str(word) for word in words])
    assert not ended.value.code


def node(number, port, words):
    """Do what `torchrun --nnodes=2` does, but fork the rank."""
    place = {"rdzv_endpoint": f"127.0.0.1:{port}", "rdzv_configs": {"rank": number}}
    config = LaunchConfig(
        2,
        2,
        1,
        run_id="test",
        rdzv_backend="static",
        local_addr="127.0.0.1",
        start_method="fork",
        **place,
    )
    elastic_launch(config, command_line)(words)


def test_two_nodes(tiny, cli, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = *tiny.train, "--json", "--out"
    nodes = [Forked(node, n, port, (*words, tmp_path / str(n))) for n in range(2)]
    (out, err), (silence, _) = (each.communicate() for each in nodes)
    assert [each.poll() for each in nodes] == [0, 0], err
    assert (json.loads(out)["steps"], silence, b"in 2 processes" in err) == (6, b"", True)
    assert (cli("verify", tmp_path / "0").status, (tmp_path / "1").exists()) == (0, False)


def as_launched(rank, words):
    os.environ |= {"TORCHELASTIC_RUN_ID": "test", "LOCAL_RANK": str(rank)}
    os.environ["LOCAL_WORLD_SIZE"] = os.environ["WORLD_SIZE"]
    command_line(words)


class ForkedCommands(Commands):
    """Only a run that is to be killed starts its ranks through the launcher."""

    def start(self, words):
        return Forked(main, words)

    def run(self, words):
        results(int(words[words.index("--processes") + 1]), as_launched, words)

    def verifies(self, run):
        (process := self.start(["verify", str(run)])).communicate()
        return process.poll() == 0


@pytest.mark.parametrize(("processes", "kills"), [(1, 2), (2, 1)])
def test_runs_that_are_killed_end_with_the_same_bytes(tmp_path, processes, kills):
    data = draw_set(tmp_path / "set", ["disc", "cross"], train=24, valid=3, seed=0)
    assert check_kills(ForkedCommands(), tmp_path, data, processes, kills, random.Random(0), [])

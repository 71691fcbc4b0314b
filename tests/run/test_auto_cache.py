"""An automatic cache that does not hit turns itself off, at the same update in a resumed run."""

import io
from contextlib import redirect_stderr
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from frostline.engine.checkpoint import Checkpoint
from frostline.engine.executor import Executor
from frostline.run.auto_cache import _Lookups
from tests.fast.test_cache import fit
from tests.parallel.ranks import results

OFF = "Cache off: it did not hit, as the inputs were still new in update"


class Pictures(Dataset):
    """The first batch is always the same, so it does not show that the others are augmented."""

    def __init__(self, noise):
        self.noise = noise
        self.pictures = torch.randn(32, 3, 20, 20, generator=torch.Generator().manual_seed(1))

    def __len__(self):
        return len(self.pictures)

    def __getitem__(self, index):
        return self.pictures[index] + self.noise * (index > 1) * torch.rand(()), index % 3


def run(noise=1, epochs=3, **options):
    """Return the weights, what was said, and whether each training pass had the cache. However
    short the run is, it starts with the cache on."""
    cached, forward = [], Executor.forward

    def watched(self, *arguments):
        if torch.is_grad_enabled():
            cached.append(self.features is not None)
        return forward(self, *arguments)

    with (
        redirect_stderr(io.StringIO()) as said,
        mock.patch.object(Executor, "forward", watched),
        mock.patch("frostline.run.auto_cache._LEAST_HIT_RATE", 0),
    ):
        weights = fit(DataLoader(Pictures(noise), 2), epochs=epochs, **options)
    return weights, said.getvalue(), cached


def last_checkpoint(folder):
    return Checkpoint.read(max((folder / "checkpoints").iterdir()))


def test_it_says_so_once_and_the_checkpoint_records_it(tmp_path):
    _, said, cached = run(out=tmp_path)
    assert said.count("Cache on") == said.count("Cache off") == said.count(f"{OFF} 24.") == 1
    assert cached == [True] * 24 + [False] * 24
    assert last_checkpoint(tmp_path).run["auto_cache"] == {"off_after": 24}


@pytest.mark.parametrize("noise", [0, 1])
def test_a_cold_cache_changes_no_decision(tmp_path, noise):
    whole, _, wanted = run(noise)
    cached = []
    for steps in (16, 23, 24, 30, None):
        resumed, _, more = run(noise, out=tmp_path, steps=steps, resume=True)
        cached += more
    assert (resumed, cached) == (whole, wanted) and all(cached) == (not noise)


def test_a_cache_that_was_asked_for_stays_on():
    assert all(run(cache="memory")[2])


def test_so_does_that_of_a_run_from_before_it_could_turn_off(tmp_path):
    read = Checkpoint.read
    run(out=tmp_path, steps=1)
    with mock.patch.object(
        Checkpoint, "read", lambda path, **how: replace(read(path, **how), skips_rows=False)
    ):
        assert all(run(out=tmp_path, resume=True)[2])


def stopped_and_whole(rank, folder):
    first = run(epochs=6, out=folder / str(rank), steps=6)[2]
    resumed, _, more = run(epochs=6, out=folder / str(rank), resume=True)
    whole, _, cached = run(epochs=6)
    assert (resumed, first + more) == (whole, cached)
    return whole, cached


def test_all_ranks_turn_it_off_together(tmp_path):
    ours, theirs = results(2, stopped_and_whole, tmp_path)
    assert ours == theirs and ours[1][6] and not ours[1][-1]


@pytest.mark.parametrize(("again", "falls_short"), [(5000, False), (500, True)])
def test_a_small_sample_of_many_keys_shows_how_many_came_back(again, falls_short):
    lookups = _Lookups()
    for key in (*range(15_000 - again), *range(again)):
        lookups.add("trunk", str(key))
    assert len(lookups.counts) <= 256 and lookups.fall_short_of(1 / 3) == falls_short

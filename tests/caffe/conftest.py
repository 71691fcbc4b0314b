from types import SimpleNamespace

import pytest

import frostline as fl
from tests.caffe.support import NET, SOLVER, datum, pictures, write_lmdb, written


@pytest.fixture
def build(tmp_path):
    """Load a net from pieces of text."""
    return lambda *parts, **options: fl.load(
        written(tmp_path / "built.prototxt", *parts), **options
    )


@pytest.fixture
def small(tmp_path, monkeypatch):
    """A classifier, its solver and two databases, in the working directory."""
    monkeypatch.chdir(tmp_path)
    write_lmdb(tmp_path / "train_lmdb", map(datum, *pictures(18)))
    write_lmdb(tmp_path / "test_lmdb", map(datum, *pictures(10, seed=1)))
    net, solver = (
        written(tmp_path / "net.prototxt", NET),
        written(tmp_path / "solver.prototxt", SOLVER),
    )
    fl.load(net).save(weights := tmp_path / "start.caffemodel")
    train = "train", solver, "--device", "cpu"
    return SimpleNamespace(net=net, solver=solver, weights=weights, train=train)

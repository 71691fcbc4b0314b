import numpy as np
import pytest
from matplotlib import pyplot

import frostline as fl
from frostline.caffe2 import core, net_drawer, visualize


def edges(graph):
    labels = {node.get_name(): node.get("label")[1:-1].split()[0] for node in graph.get_nodes()}
    return [(labels[e.get_source()], labels[e.get_destination()]) for e in graph.get_edges()]


def test_a_drawing_follows_overwritten_blobs():
    net = core.Net("drawn")
    net.Add([net.Tanh(net.Relu('a:"b"', "x"), "y"), "x"], "x")
    graph = net_drawer.GetPydotGraph(net)
    assert len(graph.get_nodes()) == 3 + 4
    assert edges(graph)[:4] == [(r"a:\"b\"", "Relu"), ("Relu", "x"), ("x", "Tanh"), ("Tanh", "y")]
    chain, ops = [("Relu", "Tanh"), ("Tanh", "Add")], net.Proto().op
    assert edges(net_drawer.GetPydotGraphMinimal(ops, "all")) == [*chain, ("Relu", "Add")]
    assert edges(net_drawer.GetPydotGraphMinimal(ops, minimal_dependency=True)) == chain


@pytest.fixture
def shown():
    pyplot.switch_backend("agg")
    yield lambda: pyplot.gca().images[-1].get_array().tolist()
    pyplot.close("all")


def test_images_are_shown_in_a_grid(shown):
    batch = np.arange(6.0).reshape(3, 1, 1, 2)
    grid = np.array([[0, 1, 2.5, 2, 3], [2.5] * 5, [4, 5, 2.5, 2.5, 2.5]])
    visualize.NCHW.ShowMultiple(batch)
    assert shown() == grid.tolist()
    visualize.NHWC.ShowImages(batch.reshape(3, 1, 2, 1) * 2 - 7)
    assert np.allclose(shown(), grid / 5)
    visualize.NCHW.ShowChannels(batch[:, 0])
    assert shown() == grid.tolist()
    visualize.NCHW.ShowSingle(batch[:, 0] / 8)
    assert shown() == [[[0, 0.25, 0.5], [0.125, 0.375, 0.625]]]
    with pytest.raises(fl.FrostlineError, match="ShowChannels"):
        visualize.NCHW.ShowMultiple(np.zeros((1, 5, 2, 2)))

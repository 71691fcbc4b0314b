"""Each task's scores, against cases that were worked out by hand."""

import math

import pytest
import torch
import torch.nn.functional as F

from frostline.run.report.confusion import matrix
from frostline.tasks.classification import ClassificationTask
from frostline.tasks.multilabel import MultilabelTask
from frostline.tasks.regression import RegressionTask, TargetScale
from frostline.tasks.tagging import TaggingTask


def measured(task, outputs, targets):
    """The samples come in two batches of different sizes."""
    pairs = (outputs[:1], targets[:1]), (outputs[1:], targets[1:])
    return [task.measure(*pair) for pair in pairs], [1, len(targets) - 1]


def column(data, key, rows="classes"):
    return pytest.approx([row[key] for row in data[rows]])


def test_classes():
    task, guesses = ClassificationTask([*"abcd"]), torch.tensor([0, 0, 1, 1, 0, 1])
    found = measured(task, F.one_hot(guesses, 4).float(), torch.tensor([0, 0, 0, 1, 2, 1]))
    data = task.describe(*found)[1]
    assert list(data)[:2] == ["top1", "f1"]
    assert (data["top1"], data["f1"]) == pytest.approx((4 / 6, (2 / 3 + 4 / 5 + 0) / 3))
    assert column(data, "precision") == [2 / 3, 2 / 3, 0, 0]
    assert column(data, "recall") == [2 / 3, 1, 0, 0]
    assert task.confusion(found[0])["cells"] == [[0, 0, 2], [0, 1, 1], [1, 1, 2], [2, 0, 1]]


def test_label_sets():
    task = MultilabelTask([*"abc"])
    logits = torch.tensor([[3.0, -1, -1], [2, 1, -1], [-1, 2, -1], [-2, -3, -1]])
    truth = torch.tensor([[1.0, 0, 0], [0, 1, 0], [1, 1, 0], [0, 0, 0]])
    data = task.describe(*measured(task, logits, truth))[1]
    assert column(data, "f1") == [1 / 2, 1, 0] and column(data, "ap") == [(1 + 2 / 3) / 2, 1, 0]
    assert [data[key] for key in ("f1", "f1_micro", "map")] == pytest.approx(
        [3 / 4, 3 / 4, 11 / 12]
    )
    assert [[one.name for one in own] for own in task.predict(logits, 0.5)] == [
        *(["a"], ["a", "b"], ["b"], [])
    ]


def test_numbers_are_scored_in_their_own_units():
    task = RegressionTask()
    task.names, task.scale = ["price", "year"], TargetScale([100, 2000], [10, 1])
    outputs = torch.tensor([[0.0, 0], [1, 1], [2, 2]])
    truth = torch.tensor([[100.0, 2000], [113, 2001], [117, 2002]])
    data = task.describe(*measured(task, outputs, truth))[1]
    assert column(data, "mae", "targets") == [2, 0] and data["mae"] == pytest.approx(1)
    assert column(data, "rmse", "targets") == [math.sqrt(6), 0]
    assert column(data, "r2", "targets") == [1 - 18 / 158, 1]
    assert data["loss"] == pytest.approx(0.18 / 6)


@pytest.mark.parametrize(
    ("tags", "entities"),
    [
        ("B-P I-P O B-P B-P I-L", "0-2P 3-4P 4-5P 5-6L"),
        ("I-P I-P B-P O I-L I-P", "0-2P 2-3P 4-5L 5-6P"),
        ("S-P B-P I-P E-P E-P S-P I-P", "0-1P 1-4P 4-5P 5-6P 6-7P"),
        ("U-P B-L L-L O B-A-B I-A-B", "0-1P 1-3L 4-6A-B"),
        ("B I O I", "0-2entity 3-4entity"),
        ("NN NN O -LRB- IN", "0-1NN 1-2NN 3-4-LRB- 4-5IN"),
    ],
)
def test_entities_are_those_of_conlleval(tags, entities):
    classes = sorted(set(tags.split()))
    found = TaggingTask(classes).entities([*map(classes.index, tags.split())])
    assert " ".join(f"{start}-{stop}{name}" for start, stop, name in found) == entities


def test_an_entity_needs_its_type_and_both_ends():
    task = TaggingTask(["O", "B-P", "I-P", "B-L"])
    truth = torch.tensor([[-100, 1, -100, 2, 3], [1, 2, 0, 3, -100], [2, 0, 0, -100, -100]])
    guesses = torch.tensor([[3, 1, 3, 2, 3], [1, 0, 0, 1, 3], [1, 0, 3, 1, 1]])
    data = task.describe(*measured(task, F.one_hot(guesses, 4).float(), truth))[1]
    assert [data[key] for key in ("precision", "recall", "f1", "accuracy")] == pytest.approx(
        [3 / 6, 3 / 5, 6 / 11, 6 / 10]
    )
    assert column(data, "entities") == [3, 2] and column(data, "f1") == [4 / 7, 1 / 2]
    assert data["loss"] == pytest.approx(math.log(math.e + 3) - 6 / 10)


def test_a_matrix_of_many_classes_keeps_the_commonest_mistakes():
    cells = [[n, n, 5] for n in range(1000)] + [[n, n + 1, n] for n in range(1, 900, 2)]
    found = matrix({"classes": [*map(str, range(1000))], "cells": cells})
    assert found.names == [*map(str, range(861, 901))] and found.rows[0][1].samples == 861
    assert found.mistakes[0] == ("899", "900", (899, 899 / 904))

"""Check that the benchmarks still find the private names of frostline that they use."""

from importlib import import_module

import pytest


@pytest.mark.parametrize(
    "name",
    [
        "adaptive_plans",
        "compare",
        "contender",
        "devices",
        "finetuning",
        "gpu_check",
        "finetuning_trainer",
        "growth",
        "overhead",
        "precision",
        "precision_scores",
        "pretrained",
        "pretrained_contender",
        "processes",
        "sharding",
        "sharding_contender",
        "sweep",
        "switching",
    ],
)
def test_a_benchmark_imports(name):
    assert callable(import_module(f"benchmarks.{name}").main)


def test_whole_run_finds_the_methods_that_it_times():
    parts = import_module("benchmarks.whole_run").PARTS.values()
    assert [
        (owner, name) for part in parts for owner, name in part if name not in vars(owner)
    ] == []

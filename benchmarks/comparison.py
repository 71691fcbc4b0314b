"""The command line that the comparisons with plain PyTorch share."""

import argparse
from collections.abc import Iterable, Iterator, Mapping, Sequence

Comparisons = Mapping[str, tuple[Sequence[str], int]]
"""Each workload has its contenders and its number of timed rounds."""


def parse_options(
    description: str | None, workloads: Iterable[str], writes: object
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--workload", action="append", choices=list(workloads))
    parser.add_argument("--contender", action="append", help="time only plain and this one")
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--write", action="store_true", help=f"update {writes}")
    return parser.parse_args()


def chosen(
    options: argparse.Namespace, comparisons: Comparisons
) -> Iterator[tuple[str, list[str], int]]:
    """Yield each workload that the options ask for, with its contenders and its rounds."""
    for workload in options.workload or comparisons:
        usual, rounds = comparisons[workload]
        names = ["plain", *options.contender] if options.contender else list(usual)
        yield workload, names, options.rounds or rounds

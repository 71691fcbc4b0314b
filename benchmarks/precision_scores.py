"""Train whole jobs in float32 and with `--frozen-precision int8`, and compare their final scores.

Each score is that of the model in full precision, which is what `train` reports.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import mean

from benchmarks import page
from benchmarks.finetuning import data_for, run
from benchmarks.finetuning_trainer import JOBS
from benchmarks.pretrained_workloads import DATA

# Each job has its seeds, and the flags by which it differs from the plan that `train` chooses. On
# the photographs only the head trains, so that the error of the whole backbone counts.
COMPARISONS = {
    "clothing-resnet": ([0, 1, 2], ["--freeze=resnet"]),
    "clothing-dinov2": ([0, 1, 2], ["--freeze=dinov2"]),
    "banking77": ([0], []),
    "e2e": ([0], ["--set=train.epochs=1", "--set=train.batch=8"]),
    "bccd": ([0, 1, 2], []),
}


def score(name: str, precision: str, seed: int, folder: Path, cache: str) -> float:
    if name == "bccd":
        files, metric = DATA / "yolo-fastest", "map50"
        options = [files / "bccd-frozen.cfg", "--data", DATA / "bccd" / "bccd.data"]
        options += ["--weights", files / "yolo-fastest-1.1.conv.109"]
    else:
        job = JOBS[name]
        (train, valid), metric = data_for(job, folder), job.score
        options = [f"hf:{job.model}", "--data", train, "--valid", valid]
        options += [*COMPARISONS[name][1], "--set=train.validate_every=100%"]
        options += ["--cache", cache] if job.kind == "images" else []
    options += ["--frozen-precision", precision, "--seed", seed, "--out", folder / "run"]
    return run("frostline", "train", *options, "--device=cpu", "--json")[0][metric]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", action="append", choices=list(COMPARISONS))
    parser.add_argument("--write", action="store_true", help=f"update {page.PATH}")
    options = parser.parse_args()
    table = [
        "| Job | Float32, by seed | int8, by seed | Difference of the means |",
        "|---|---|---|---|",
    ]
    cache = tempfile.TemporaryDirectory()  # The runs of all seeds share their float32 features.
    for name in options.job or COMPARISONS:
        found: dict[str, list[float]] = {"float32": [], "int8": []}
        for seed in COMPARISONS[name][0]:
            for precision, scores in found.items():
                with tempfile.TemporaryDirectory() as folder:
                    scores.append(score(name, precision, seed, Path(folder), cache.name))
                print(json.dumps([name, precision, seed, scores[-1]]), file=sys.stderr)
        listed = (", ".join(f"{each:.3f}" for each in scores) for scores in found.values())
        gap = mean(found["int8"]) - mean(found["float32"])
        table.append(f"| `{name}` | {' | '.join(listed)} | {gap:+.4f} |")
    page.show("precision-scores", [page.hardware(), "", *table], options.write)


if __name__ == "__main__":
    main()

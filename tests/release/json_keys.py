"""Collects the keys of each command's JSON, and of a run's files, for each kind of model."""

import json
from pathlib import Path

from tests.release import scenarios
from tests.release.comparing import tensor_file
from tests.release.playing import succeed

TRAINED = "detector", "classifier", "caffe-lmdb", "recipe-layers", "recipe-cfg", "recipe-text"
KINDS = *TRAINED, "chosen-plan", "darknet-lines"
# Under these keys the names are those of tensors, layers or files.
_BY_NAME = "frozen", "free", "files", "holds", "probe", "layers", "origins", "moved", "seconds"
_BY_NAME += "sha256", "optimizers", "rates", "state", "elsewhere", "thaws"


def _paths(value, above="", closed=()):
    if isinstance(value, list):
        for item in value:
            yield from _paths(item, f"{above}[]", closed)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield (path := f"{above}.{key}".removeprefix("."))
            if not (key in closed and isinstance(item, dict)):
                yield from _paths(item, path, closed)


def _keys(value, closed=()):
    return {"(keys)": sorted(set(_paths(value, closed=closed)))}


def _run_files(run):
    files = {name: json.loads((run / name).read_text()) for name in ("run.json", "samples.json")}
    for name in ("ledger.jsonl", "metrics.jsonl", "diary.jsonl"):
        files[name] = [json.loads(line) for line in (run / name).read_text().splitlines()]
    metadata, _ = tensor_file(max(run.glob("checkpoints/*")))
    files["checkpoint"] = json.loads(metadata["frostline"])
    return {name: _keys(value, _BY_NAME) for name, value in files.items()}


def of(kind):
    """Return the keys by command line or file, after working in the current directory."""
    found = {}

    def say(line):
        if "--json" in line:
            found[" ".join(line.split())] = _keys(succeed(line).data)

    if kind not in TRAINED:
        scenarios.SCENARIOS[kind](say)
        return found
    training = scenarios.TRAININGS[kind]
    training.prepare()
    say(f"check {training.net} {training.data} {training.weights} --json")
    say(f"explain {training.net} --json")
    training.train(say)
    for name, line in training.uses.items():
        # A report is slow to draw, and its keys do not depend on the model.
        if name != "report" or kind == "classifier":
            say(f"{line} --json")
    say(f"diff run/{training.final} run/{training.final} --frozen {training.frozen} --json")
    if kind == "classifier":
        say("export run --out exported.onnx --json")
    return found | _run_files(Path("run"))

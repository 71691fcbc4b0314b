"""Finds the differences between two plays of a scenario.

Files are held to equal bytes, once times and the scenario's own path are taken out. Those that
hold JSON or TOML may gain keys, and there may be new files.
"""

import difflib
import hashlib
import json
import re
import struct
import tomllib
from pathlib import Path

_TIMES = ("seconds", "waiting")
_PROGRESS = re.compile(r"^.*\d [a-z]+/s\b.*\n", re.MULTILINE)
_DURATION = re.compile(r"\b(in|Time:) [\d.:]+( min \d+)? (s|milli-seconds|seconds|Seconds)\b")
# The page draws times, and the other two are not written by frostline.
_IGNORED = ("*.html", "*.pyc", "*.mdb")


def lost(old, new, where=""):
    """Yield a line for each value of `old` that `new` lacks or has changed. Keys may be added."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            if key in new:
                yield from lost(value, new[key], f"{where}/{key}")
            else:
                yield f"{where}/{key} is gone"
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for number, pair in enumerate(zip(old, new, strict=True)):
            yield from lost(*pair, f"{where}/{number}")
    elif repr(old) == repr(new):
        return
    elif isinstance(old, str) and isinstance(new, str) and "\n" in old + new:
        changes = difflib.ndiff(old.splitlines(keepends=True), new.splitlines(keepends=True))
        shown = [line.rstrip() for line in changes if line[0] in "+-"]
        yield "\n      ".join([f"{where}:", *shown[:8]])
    else:
        yield f"{where} was {old!r:.150}, and is {new!r:.150}"


def tensor_file(path):
    """Return a safetensors file's metadata, and the type, shape and digest of each tensor."""
    data = Path(path).read_bytes()
    start = 8 + struct.unpack_from("<Q", data)[0]
    header = json.loads(data[8:start])
    metadata, tensors = header.pop("__metadata__", {}), {}
    for name, facts in header.items():
        first, last = (start + offset for offset in facts["data_offsets"])
        tensors[name] = f"{facts['dtype']} {facts['shape']} {_digest(data[first:last])}"
    return metadata, tensors


def _digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def _timeless(value):
    if isinstance(value, dict):
        return {key: None if key in _TIMES else _timeless(own) for key, own in value.items()}
    return [_timeless(own) for own in value] if isinstance(value, list) else value


def _ledger_entry(entry):
    """Blank the digests that cover files with paths in them, or with keys that may be added."""
    blanked = {key: None for key in ("link", "after") if key in entry}
    return entry | blanked | {key: sorted(entry[key]) for key in ("files",) if key in entry}


def _tensors(path):
    metadata, tensors = tensor_file(path)
    facts = {"names": "\n".join(sorted(tensors)), "tensors": tensors, "metadata": metadata}
    if "frostline" in metadata and "seal" in (header := json.loads(metadata["frostline"])):
        if isinstance(header.get("ledger"), dict):
            header["ledger"] = _ledger_entry(header["ledger"])
        if "metrics" in (header.get("run") or {}):
            header["run"]["metrics"] = None  # It is the length of a file that has times in it.
        metadata["frostline"] = header | {"seal": None}
        return facts
    return facts | {"bytes": _digest(path.read_bytes())}


def _output(text):
    try:
        return _timeless(json.loads(text))
    except ValueError:
        return _DURATION.sub("TIME", _PROGRESS.sub("", text))


def _contents(path, played_in):
    if path.suffix == ".safetensors":
        return _tensors(path)
    if path.suffix not in (".json", ".jsonl", ".toml", ".txt"):
        return _digest(path.read_bytes())
    text = path.read_text().replace(played_in, "FOLDER")
    if path.name == "said.json":
        return {
            line: {stream: _output(said[stream]) for stream in ("out", "err")}
            for line, said in json.loads(text)["commands"].items()
        }
    if path.suffix == ".jsonl":
        entries = _timeless([json.loads(line) for line in text.splitlines()])
        if path.name == "diary.jsonl":  # The clock decides after which updates it measures.
            return [entry for entry in entries if "seconds" not in entry]
        return [*map(_ledger_entry, entries)] if path.name == "ledger.jsonl" else entries
    if path.name == "recipe.toml" and path.with_name("run.json").exists():
        return tomllib.loads(text)
    return _timeless(json.loads(text)) if path.suffix == ".json" else text


def outcome(folder):
    """Return the comparable contents of each file that a scenario left, by its relative path."""
    played_in = json.loads((folder / "said.json").read_text())["folder"]
    return {
        path.relative_to(folder).as_posix(): _contents(path, played_in)
        for path in sorted(folder.rglob("*"))
        if path.is_file() and not any(map(path.match, _IGNORED))
    }


def differences(reference, ours):
    """Return a line for each way in which the play in `ours` departs from that in `reference`."""
    for side, folder in (("the reference", reference), ("the working tree", ours)):
        if error := json.loads((folder / "said.json").read_text())["error"]:
            return [f"It failed with {side}:\n{error}"]
    return [line.removeprefix("/") for line in lost(outcome(reference), outcome(ours))]

"""The snapshot of the release's public surface: its parts, and what it means for one to hold."""

import json
from functools import partial
from pathlib import Path

from tests.release import json_keys, signatures, stored_names

SNAPSHOT = Path(__file__).with_name("surface.json")


def parts(declared_only=False):
    """Return by name the functions that describe each part. They need an empty directory."""
    modules = {n: partial(signatures.module, n, declared_only) for n in signatures.MODULES}
    return {
        **modules,
        "returned objects": signatures.objects,
        "commands": signatures.commands,
        **{f"JSON of {kind}": partial(json_keys.of, kind) for kind in json_keys.KINDS},
        **{f"names stored by {name}": one for name, one in stored_names.SOURCES.items()},
    }


def _broken_calls(old, new):
    """Yield the ways in which a call that fitted the old parameters may not fit the new."""
    for kind in sorted({*old, *new}):
        before, now = old.get(kind, []), new.get(kind, [])
        # A parameter that was required may gain a default.
        now = [name if (name := one.partition("=")[0]) in before else one for one in now]
        if kind == "keyword_only":
            kept = set(before) <= {*now, *new.get("positional_or_keyword", ())}
        elif kind.startswith("positional") and "var_positional" in old:
            kept = now == before
        else:
            kept = now[: len(before)] == before
        if not kept or any("=" not in one and "*" not in one for one in set(now) - set(before)):
            yield f"{kind} were {before}, and are {now}"


def broken(old, new, where=""):
    """Yield a line for each promise of the old description that the new one does not keep."""
    for key, before in old.items():
        now, place = new.get(key), f"{where}/{key}".removeprefix("/")
        if key not in new:
            yield f"{place} is gone"
        elif key == "(parameters)":
            yield from (f"{place}: {line}" for line in _broken_calls(before, now))
        elif key == "(keys)":
            yield from (f"{place}: {one} is gone" for one in before if one not in now)
        elif isinstance(before, dict) and isinstance(now, dict):
            yield from broken(before, now, place)
        elif before != now:
            yield f"{place} was {before!r}, and is {now!r}"


def as_text(value, indent=""):
    """Return JSON with a line for each entry, where a list or a short table is one entry."""
    if len(whole := json.dumps(value)) < 100 or not isinstance(value, dict):
        return whole
    inner = indent + " "
    rows = (f"{inner}{json.dumps(key)}: {as_text(own, inner)}" for key, own in value.items())
    return "{\n" + ",\n".join(rows) + f"\n{indent}}}"

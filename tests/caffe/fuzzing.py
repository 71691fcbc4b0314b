"""Damage Caffe's files at random. For a longer run: python -m tests.caffe.fuzzing SEED ROUNDS"""

import math
import random
import re
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import torch

import frostline as fl
from frostline.codecs.caffe_grammar import GRAMMAR
from frostline.codecs.error_list import ErrorList
from frostline.errors import FormatError, FrostlineWarning, GraphError, PlanError
from frostline.sources.caffe.data_layers import DataLayers
from frostline.sources.caffe.network import Net
from frostline.sources.caffe.opening import lay_out, read_net
from frostline.sources.caffe.record import probe
from frostline.sources.caffe.rules import review, rules
from frostline.sources.caffe.test_nets import TestNets
from tests.caffe.support import CASES, datum, pictures, write_lmdb

KINDS = (
    "net.prototxt",
    "solver.prototxt",
    "start.caffemodel",
    "mean.binaryproto",
    "list.txt",
    "datum",
)
NUMBERS = [
    *map(str, (0, 1, 2, 3, 5, -1, -2, 0.5, 1e38, -1e38, 1e-40, 2**31 - 1, 2**32 - 1, 2**63 - 1))
]
PUNCTUATION = [*"{}<>[]:,;#\"'\\\n\0", '""', "é", "1e999", "0x", "true"]
SMALL = 10**6


def damaged_text(text, draw):
    tokens = re.findall(r'\s+|"[^"\n]*"|[\w.-]+|.', text)
    for _ in range(draw.choice((1, 1, 2, 4))):
        at, move = draw.randrange(len(tokens)), draw.random()
        if move < 0.35:
            tokens[draw.choice([n for n, t in enumerate(tokens) if t[-1:].isdigit()] or [at])] = (
                draw.choice(NUMBERS)
            )
        elif move < 0.5:
            strings = [n for n, t in enumerate(tokens) if t[:1] == '"'] or [at]
            tokens[draw.choice(strings)] = tokens[draw.choice(strings)]
        elif move < 0.8:
            at = draw.choice([n for n, t in enumerate(tokens) if t == "{"] or [0])
            tokens[at] += f" {setting(tokens[at - 2] if at else 'solver', draw)} "
        else:
            tokens[at] = draw.choice(["", draw.choice(PUNCTUATION), draw.choice(tokens)])
    return "".join(tokens).encode()


def setting(holder, draw):
    """A field that the block may well have, with any value."""
    kinds = [m[holder].kind for m in GRAMMAR.messages.values() if holder in m]
    name, field = draw.choice(
        list(GRAMMAR.messages.get((kinds or ["Solver"])[0], {"a": None}).items())
    )
    if field and field.kind in GRAMMAR.messages:
        return f"{name} {{ {setting(name, draw)} }}"
    is_text = field and field.kind in ("string", "path")
    return (
        f'{name}: "{draw.choice(["", "a", "w", "."])}"'
        if is_text
        else f"{name}: {draw.choice(NUMBERS)}"
    )


def damaged_bytes(data, draw):
    data = bytearray(data)
    for _ in range(draw.choice((1, 2, 8))):
        at = draw.randrange(draw.choice((min(30, len(data)), len(data))) + 1)
        if draw.random() < 0.7:
            data[at : at + 1] = draw.randbytes(1)
        else:
            data[at : at + draw.choice((0, 1, 50))] = draw.choice((b"", b"\xff" * 9 + b"\x01"))
    return bytes(data)


def use(folder, kind):
    """All that comes before a first update, and a pass of each net that is small."""
    if kind == "start.caffemodel":
        fl.load(folder / "net.prototxt", folder / kind, phase="TRAIN")
        return
    for phase in ("TRAIN", "TEST"):
        found, solver = read_net(folder / "solver.prototxt", phase)
        layout, problems = lay_out(found), ErrorList()
        blobs = [*layout.shapes.values(), *(stored.spec.shape for stored in layout.stored)]
        sizes = [*map(math.prod, blobs), *(layer.spec.scratch for layer in layout.layers)]
        if max(sizes) > SMALL:
            continue
        net = Net(layout).train(phase == "TRAIN")
        if phase == "TRAIN":
            settings = solver and solver.settings
            review(net, rules(net, settings), settings)
            if solver:
                TestNets(solver, net, solver.weights(), 0, problems)
        net.blobs(*probe(layout))
        inputs = [torch.rand(layout.shapes[name]) for name in layout.inputs]
        if all(feeder.type != "Input" for feeder in layout.feeders):
            feed = DataLayers(layout, [0], None, problems)
            feed.check(problems)
            problems.require_none()
            inputs = feed.batch(0).inputs
        with torch.no_grad():
            for name, blob in net.blobs(*inputs).items():
                assert blob.shape == layout.shapes[layout.blobs[name]], name


def run(kind, scratch, seed, rounds):
    """How many were accepted, and how many refused."""
    draw, accepted = random.Random(f"{kind} {seed}"), 0
    root = shutil.copytree(CASES, scratch / "cases", dirs_exist_ok=True)
    name = "list.txt" if kind == "datum" else kind
    folders = sorted(
        p.parent for p in root.glob(f"*/{name}") if p.with_name("solver.prototxt").exists()
    )
    for _ in range(rounds):
        folder = draw.choice(folders)
        path = folder / ("raw_lmdb/data.mdb" if kind == "datum" else kind)
        clean = path.read_bytes()
        if kind == "datum":
            write_lmdb(
                path.parent, [damaged_bytes(datum(pictures(1, 9)[0][0, :, :8].copy(), 1), draw)]
            )
        elif kind.endswith("txt") and draw.random() < 0.9:
            path.write_bytes(damaged_text(clean.decode(), draw))
        else:
            path.write_bytes(damaged_bytes(clean, draw))
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", FrostlineWarning)
                use(folder, kind)
            accepted += 1
        except (FormatError, PlanError):
            pass
        except GraphError as error:  # Labels that the net computes are not checked beforehand.
            assert "out of bounds" in str(error), error
        path.write_bytes(clean)  # After any other error, the damaged file stays to be looked at.
    return accepted, rounds - accepted


if __name__ == "__main__":
    for kind in KINDS:
        scratch = Path(tempfile.mkdtemp())
        print(kind, scratch, *run(kind, scratch, int(sys.argv[1]), int(sys.argv[2])), flush=True)
        shutil.rmtree(scratch)

"""PyTorch's private names are used in one module, and frostline trains without them."""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src/frostline"
REMOVED = [
    "torch._C:_len_torch_dispatch_stack",
    "torch._C._autograd:_get_sequence_nr",
    "torch._C._autograd:_top_saved_tensors_default_hooks",
    "torch._C._functorch:is_legacy_batchedtensor",
    "torch._C._dynamo.eval_frame:set_code_exec_strategy",
    "torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack",
    "torch.overrides:_get_current_function_mode",
    "torch.utils._python_dispatch:_disable_current_modes",
]
SCRIPT = """
import json, sys, warnings
from pkgutil import resolve_name

import torch._dynamo  # Optimizers import it on first use, and it reads some of the names then.

for owner, name in (removed.split(":") for removed in sys.argv[1:]):
    delattr(resolve_name(owner), name)

import frostline as fl
from frostline.tensors.digests import digest
from tests.support import batches, net, train


def run(**options):
    torch.manual_seed(0)
    model = net()
    # This is large enough for the fast path to fuse the optimizer.
    model.head = torch.nn.Sequential(torch.nn.Linear(6, 2**17), torch.nn.Linear(2**17, 3))
    rules = [fl.Optimize("*", fl.AdamW(lr=1e-4)), fl.Freeze("stem"), fl.Freeze("body", until=3)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engine = fl.Engine(model, rules, **options)
        train(engine, batches(2) * 2)
        engine.check()
        notes = engine.explain().data["notes"]
    return {
        "tensors": {name: digest(tensor) for name, tensor in model.state_dict().items()},
        "warnings": [[w.category.__name__, str(w.message)] for w in caught],
        "notes": notes,
    }


print(json.dumps({"plain": run(fast=False), "fast": run(), "cached": run(cache="memory")}))
"""


@pytest.fixture(scope="module")
def runs():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(PACKAGE.parent), str(ROOT)])}
    command = [sys.executable, "-c", SCRIPT, *REMOVED]
    return json.loads(subprocess.check_output(command, env=environment, text=True))


@pytest.mark.parametrize("kind", ["fast", "cached"])
def test_without_some_names_it_warns_once_and_takes_the_plain_path(runs, kind):
    ((category, message),) = runs[kind]["warnings"]
    assert category == "FrostlineWarning"
    assert "has no torch._C._functorch.is_legacy_batchedtensor" in message
    assert f"and {len(REMOVED) - 5} more, so the fast path and the cache are off" in message
    assert any("fast path is off (this PyTorch has no" in note for note in runs[kind]["notes"])
    assert runs[kind]["tensors"] == runs["plain"]["tensors"]


def test_the_plain_path_does_not_warn(runs):
    assert runs["plain"]["warnings"] == []


def private_names(source):
    """Yield the private names of PyTorch that this source imports, uses or has in a string."""
    nodes = list(ast.walk(ast.parse(source)))
    imported = {"torch": "torch"}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    texts = list(imported.values())
    for node in nodes:
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            texts.append(f"{imported.get(first)}.{rest}")
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            texts.append(node.value)
    for text in texts:
        yield from re.findall(r"\btorch(?:\.\w+)*\._(?!_)\w+", text)


@pytest.mark.parametrize(
    ("source", "is_private"),
    [
        ("torch._C.foo()", True),
        ("import torch._dynamo", True),
        ("from torch.utils import _pytree as trees", True),
        ("from torch.utils._pytree import tree_map", True),
        ("from torch import nn\nnn.modules.conv._ConvNd", True),
        ("resolve('torch._C')", True),
        ("torch.__version__, self._torch, torch.Tensor.__add__", False),
    ],
)
def test_the_search_finds_each_way_to_name_one(source, is_private):
    assert any(private_names(source)) == is_private


def test_no_other_module_mentions_a_private_name():
    found = {
        (path.name, name)
        for path in PACKAGE.rglob("*.py")
        if path.name != "_torch_compat.py"
        for name in private_names(path.read_text())
    }
    # The reader of `.pt` files matches these in a file's text, and never looks them up in PyTorch.
    assert not {(file, name) for file, name in found if "._rebuild" not in name}

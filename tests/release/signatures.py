"""Describes the names, members and signatures of the public modules, and each command's options."""

import dataclasses
import functools
import inspect
import re
from importlib import import_module
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from typer.core import TyperGroup

import frostline as fl
from frostline.cli.app import main
from tests.release import inputs, loops
from tests.release.stored_names import RULES

_CAFFE2 = """brew core data_parallel_model model_helper modeling.initializers native optimizer
modeling.parameter_info models.resnet optimizer_context predictor.mobile_exporter proto.caffe2_pb2
scope workspace"""
MODULES = [
    "frostline",
    "frostline.schedules",
    "frostline.integrations.lightning",
    "frostline.integrations.transformers",
    *(f"frostline.caffe2.{name}" for name in _CAFFE2.split()),
]
_PROTOCOLS = """__and__ __call__ __enter__ __exit__ __getitem__ __invert__ __iter__ __len__ __or__
__rand__ __ror__ _repr_html_"""


def _is_ours(thing):
    return str(getattr(thing, "__module__", "")).split(".")[0] == "frostline"


def signature(function):
    """Return each parameter as `name`, `name=default`, `*name` or `**name`, in lists by kind."""
    found = {}
    for name, one in inspect.signature(function).parameters.items():
        if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            name = "*" * (1 + (one.kind is one.VAR_KEYWORD)) + name
        elif one.default is not one.empty:
            name += "=" + re.sub(r"<.*>", "<object>", repr(one.default))
        found.setdefault(one.kind.name.lower(), []).append(name)
    return {"(parameters)": found}


def _members(kind, instance=None):
    """Return the public members that frostline gives a class, and those that an instance adds."""
    ours = [base for base in kind.__mro__ if _is_ours(base)]
    names = {name for base in ours for name in vars(base)}
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    names |= set(getattr(instance, "__dict__", ()))
    found = {}
    for name in sorted(names):
        if not name.startswith("_") or name in _PROTOCOLS.split():
            member = getattr(kind, name, None)
            found[name] = signature(member) if inspect.isroutine(member) else {}
    return found


def _described(thing):
    if inspect.isclass(thing) and _is_ours(thing):
        bases = [base for base in thing.__mro__[1:] if not _is_ours(base) or _is_exported(base)]
        found = {"is a": {base.__name__: {} for base in bases}, "members": _members(thing)}
        return found if issubclass(thing, BaseException) else found | signature(thing)
    if inspect.isfunction(thing) or isinstance(thing, functools.partial):
        return signature(thing)
    return {}


def _is_exported(kind):
    return kind.__name__ in fl.__all__


def _is_declared(module, name):
    """Tell whether a module's own text defines the name, as opposed to importing it."""
    pattern = rf"^((def|class) {name}\b|(\w+ = )*{name} = )"
    return re.search(pattern, inspect.getsource(module), re.MULTILINE)


def module(name, declared_only=False):
    """Describe what a module exports. Without `__all__`, that is all its public names."""
    found = import_module(name)
    names = getattr(found, "__all__", None) or [
        own
        for own in vars(found)
        if not own.startswith("_") and (not declared_only or _is_declared(found, own))
    ]
    return {own: _described(getattr(found, own)) for own in sorted(names)}


def objects():
    """Describe the objects that public calls return. This writes into the current directory."""
    engine, model = loops.small_engine(until=1), nn.BatchNorm1d(2).requires_grad_(False)
    with fl.audit(model) as findings:
        model(torch.eye(2))
    inputs.classifier()
    inputs.caffe_lmdb()
    made = {
        "Engine": engine,
        "Engine.explain": engine.explain(),
        "fit": loops.fit_thaw(None, steps=1),
        "audit": findings,
        "audit's finding": findings.leaks["running_mean"],
        "load of a .cfg": fl.load("net.cfg", "start.weights"),
        "load of a .prototxt": fl.load("net.prototxt"),
        "select": fl.select("a"),
        "role": fl.role("bias"),
        "upto": fl.upto("a"),
        "Cache": fl.Cache(),
        "DropBlock": fl.DropBlock(3, 0.1),
        "Residual": fl.Residual(nn.Identity()),
    }
    made |= {type(rule).__name__: rule for rule in RULES.values() if _is_exported(type(rule))}
    return {name: _members(type(one), one) for name, one in made.items()}


def _parser(*words):
    """Return the group of commands that `main` hands these words to."""
    with mock.patch.object(TyperGroup, "main", autospec=True, side_effect=SystemExit) as entered:
        try:
            main(list(words))
        except SystemExit:
            return entered.call_args.args[0]


def _options(command):
    arguments, flags = [], {}
    for one in command.params:
        default = str(one.default) if isinstance(one.default, Path) else one.default
        value = "" if one.required else f"={default!r}"
        if one.param_type_name == "argument":
            arguments.append(one.metavar + value)
            continue
        form = "switch" if one.is_flag else "repeated" if one.multiple else "value"
        flags |= dict.fromkeys(one.opts, form + value)
        flags |= dict.fromkeys(one.secondary_opts, f"opposite of {one.opts[0]}")
    found = {"(parameters)": {"positional_only": arguments}, "flags": flags}
    found["required flags"] = [
        o.opts[0] for o in command.params if o.required and o.opts[0] in flags
    ]
    return found


def commands():
    """Describe the arguments and flags of each command, hidden ones included."""
    root, darknet = _parser("train"), _parser("detector")
    every = {"frostline": root, **darknet.commands, **root.commands}
    return {name: _options(command) for name, command in sorted(every.items())}

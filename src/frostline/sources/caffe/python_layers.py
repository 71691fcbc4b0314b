"""Put the user's modules in the place of a net's Python layers. What the net names is never
imported."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from frostline.codecs.prototxt import Block, quoted
from frostline.errors import FormatError, some
from frostline.plan.rng import seeded
from frostline.sources.caffe.fillers import Shape
from frostline.sources.caffe.layer_types import BlobSpec, LayerSpec
from frostline.sources.user_code import keywords_of, user_errors

PythonLayers = Mapping[str, Callable[..., Any]]
"""Maps the name of a layer or of its class to a module, or to a class or function that makes it."""


def python_spec(mapped: PythonLayers, layer: Block, shapes: Sequence[Shape]) -> LayerSpec:
    """Try the user's module on zeros, which gives the shapes of its tops and blobs."""
    settings = layer["python_param"]
    names = layer["name"], f"{settings['module']}.{settings['layer']}", settings["layer"]
    if (key := next((name for name in names if name in mapped), None)) is None:
        name = settings["layer"] or layer["name"]
        others = f" There are modules only for {some(map(str, mapped))}." if mapped else ""
        raise layer.error(
            "type",
            f"the Python layer {quoted(name)} needs an nn.Module in its place.{others} Give "
            f"--set model.python_layers.{name}=file.py:Class, that key in a recipe, or "
            "python_layers= to fl.load.",
        )
    with seeded(0):
        module, tops = _tried(mapped[key], layer, shapes)
    learning = dict(module.named_parameters(remove_duplicate=False))
    blobs = [
        BlobSpec(name, tuple(tensor.shape), None, name in learning)
        for name, tensor in module.state_dict().items()
    ]
    return LayerSpec(partial(_module, mapped[key], layer, shapes), tops, blobs)


def _module(maker: Callable[..., Any], layer: Block, shapes: Sequence[Shape]) -> nn.Module:
    return _tried(maker, layer, shapes)[0]  # A lazy module gets its parameters in the trial.


def _tried(
    maker: Callable[..., Any], layer: Block, shapes: Sequence[Shape]
) -> tuple[nn.Module, list[Shape]]:
    try:
        with user_errors("making its module", layer.path.parent):
            module = _made(maker, layer["python_param"]["param_str"])
        trial = f"running its module on {some(str(list(shape)) for shape in shapes)}"
        with user_errors(trial, layer.path.parent), torch.no_grad():
            given = module.eval()(*map(torch.zeros, shapes))
    except FormatError as error:
        raise layer.error("type", str(error)) from error
    tops = given if isinstance(given, tuple | list) and len(layer["top"]) > 1 else [given]
    if len(tops) != len(layer["top"]) or not all(isinstance(top, Tensor) for top in tops):
        raise layer.error(
            "top",
            f"it has {len(layer['top'])} tops, but its module returns a {type(given).__name__}. "
            "Return one tensor for one top, and for more a tuple with a tensor for each.",
        )
    return module, [tuple(top.shape) for top in tops]


def _made(maker: Callable[..., Any], param_str: str) -> nn.Module:
    if isinstance(maker, nn.Module):
        return maker
    takes_it = "param_str" in keywords_of(maker)
    if param_str and not takes_it:
        raise FormatError("it has a param_str. Let what makes its module take that keyword.")
    module = maker(param_str=param_str) if takes_it else maker()
    if not isinstance(module, nn.Module):
        raise FormatError(f"it is mapped to a {type(module).__name__}. Give an nn.Module.")
    return module

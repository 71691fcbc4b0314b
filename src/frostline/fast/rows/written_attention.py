"""Recognise attention that a model writes out as two products with a softmax between them."""

import math
from collections import Counter
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from frostline.fast.autocast import product_type
from frostline.fast.axes import NotPerSampleError
from frostline.fast.rows.host_values import HostValues
from frostline.fast.rows.layers import attention_of
from frostline.fast.rows.node import RowNode
from frostline.fast.rows.operations import Call, Dropout, Input, Whole
from frostline.fast.rows.recorder import Recorder, require
from frostline.fast.rows.visibility import HIDDEN


def fuse_attention(node: RowNode, readers: Counter[RowNode], recorder: Recorder) -> None:
    """Turn the second product into attention, if nothing else reads the scores or the weights."""

    def before(reader: RowNode) -> RowNode:
        link = reader.inputs[0]
        require(type(link) is RowNode and readers[link] == 1 and not link.gradient_hooks)
        dtype = product_type(link.meta.dtype, link.meta.device)
        require((link.has_grad_mode, dtype) == (node.has_grad_mode, node.meta.dtype))
        return before(link) if _name(link) == "to" else link

    try:
        require(_is_product(node) and node.inputs[1].meta.token_axis == 2)
        link = before(node)
        dropout = link if type(link.operation) is Dropout else None
        link = before(link) if dropout else link
        require(_name(link) == "softmax" and _softmax_axis(link) in (-1, 3))
        link, scale, terms = before(link), 1.0, []
        if is_filled := _name(link) == "masked_fill":
            terms, link = [_filling(link, recorder.host)], before(link)
        while not _is_product(link):
            if _name(link) == "add" and not is_filled:
                terms.append(_term(link, scale))
            else:
                scale *= _factor(link)
            link = before(link)
        with torch.set_grad_enabled(node.has_grad_mode):
            mask = reduce(partial(recorder.host.apply, torch.add), terms) if terms else None
        queries, keys = link.inputs[0], _untransposed(link.inputs[1])
        values = node.inputs[1]
        _, operation, inputs = attention_of(recorder, queries, keys, values, mask, False, terms)
    except NotPerSampleError:
        return
    operation.scale, operation.is_written = scale, True
    if dropout and dropout.inputs[1:]:
        operation.has_factors, inputs = True, [*inputs, dropout.inputs[1]]
    elif dropout and type(draws := dropout.operation) is Dropout:
        operation.dropout, operation.seed = draws.rate, draws.seed
    node.operation, node.inputs = operation, inputs


def _is_product(node: RowNode) -> bool:
    return type(node.operation) is Whole and node.operation.call.function is torch.matmul


def _name(node: RowNode) -> str:
    return node.operation.name if type(node.operation) is Call else ""


def _arguments(node: RowNode) -> tuple[Any, ...]:
    """Return a call's arguments after its first, if that is its first input and none is named."""
    call = vars(node.operation)["call"]
    require(call.args[0] == (0,) and not call.keywords)
    return call.args[1:]


def _softmax_axis(node: RowNode) -> object:
    return vars(node.operation)["call"].args[1]


def _factor(node: RowNode) -> float:
    require(_name(node) in ("mul", "div"))
    (number,) = _arguments(node)
    require(type(number) in (int, float) and 0 < number < math.inf)
    return number if _name(node) == "mul" else 1 / number


def _term(node: RowNode, scale: float) -> Tensor:
    """Return the mask or bias that a node adds to the scores."""
    require(_arguments(node) == ((1,),) and scale == 1)
    term = _ordinary(node.inputs[1])
    require(product_type(term.dtype, term.device) == product_type(node.meta.dtype, term.device))
    return term


def _filling(node: RowNode, host: HostValues) -> Tensor:
    """Return a mask to add, which hides the scores that a node overwrites."""
    _, value = _arguments(node)
    hidden = _ordinary(node.inputs[1])
    require(type(value) in (int, float) and value <= HIDDEN and not host.best(hidden).all(-1).any())
    dtype = node.meta.dtype
    return host.apply(lambda t: torch.zeros_like(t, dtype=dtype).masked_fill_(t, -math.inf), hidden)


def _ordinary(value: Any) -> Tensor:
    """Return the ordinary tensor that an input is, or takes its rows from."""
    if type(value) is not RowNode:
        return value
    require(type(value.operation) is Input)
    return value.inputs[0]


def _untransposed(node: RowNode) -> RowNode:
    require(_name(node) == "transpose" and sorted(axis % 4 for axis in _arguments(node)) == [2, 3])
    require(node.requires_grad == node.inputs[0].requires_grad)
    return node.inputs[0]

"""The table of the torch functions that are recorded on rows. Any other needs the values."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from frostline.fast import axes
from frostline.fast.op_table import OPS, named
from frostline.fast.rows import calls, layers, shapes
from frostline.fast.rows.recorder import Recorder

Rule = Callable[[Recorder, Any, Any, dict[str, Any]], Any]
"""It returns a node, a tuple of nodes or a tensor, or raises `NotPerSampleError`."""

_WITHIN_ROWS = axes.layer_norm, axes.along, axes.normalize, axes.pad, axes.stack
_VIEWS = axes.split, axes.transpose


def _from_op_table() -> dict[Any, Rule]:
    rules: dict[Any, Rule] = {}
    for func, spec in OPS.items():
        if spec.out_of_place:
            rules[func] = partial(calls.record_in_place, spec.out_of_place)
        elif spec.axes is axes.pointwise:
            rules[func] = calls.record_pointwise
        elif spec.axes in (*_WITHIN_ROWS, *_VIEWS):
            rules[func] = partial(calls.record_call, spec.axes, spec.axes in _VIEWS)
    return rules


RULES: dict[Any, Rule] = {
    **_from_op_table(),
    **named("__rpow__ __rmul__ __radd__ reciprocal log1p logsigmoid", calls.record_pointwise),
    **named("view reshape flatten unflatten squeeze unsqueeze", shapes.record_reshape),
    **named("float double half bfloat16 to type type_as", shapes.record_conversion),
    **named("cat concat concatenate", shapes.record_cat),
    **named("permute", shapes.record_permute),
    **named("unbind", shapes.record_unbind),
    **named("clone", shapes.record_clone),
    **named("detach", shapes.record_detach),
    Tensor.contiguous: shapes.record_contiguous,
    Tensor.expand: shapes.record_expand,
    Tensor.__getitem__: shapes.record_index,
    Tensor.requires_grad_: shapes.record_gradient_flag,
    F.embedding: layers.record_embedding,
    F.linear: layers.record_linear,
    torch.addmm: layers.record_linear,
    F.dropout: layers.record_dropout,
    F.scaled_dot_product_attention: layers.record_attention,
    **named("matmul __matmul__", layers.record_matmul),
    **named("sum mean amax", layers.record_reduction),
    F.cross_entropy: layers.record_cross_entropy,
    **named("mse_loss l1_loss smooth_l1_loss huber_loss nll_loss kl_div", layers.record_whole),
    **named("binary_cross_entropy_with_logits cosine_similarity", layers.record_whole),
    **named("var std", layers.record_whole),
}

# These read only the shape, type or layout of the argument at this place.
SHAPE_READERS: dict[Any, int] = {
    **named("zeros_like ones_like empty_like full_like rand_like randn_like", 0),
    **named("new_zeros new_ones new_empty new_full new_tensor", 0),
    **named("stride is_contiguous element_size is_complex numel nelement", 0),
    **named("to type_as expand_as view_as reshape_as", 1),
}

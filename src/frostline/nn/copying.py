"""Copy a model, including one that `copy.deepcopy` refuses."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from frostline.plan.unsharded_copy import deep_copy
from frostline.tensors.parts import tensor_leaves


def copy_of(model: nn.Module, replaced: Mapping[int, Any] | None = None) -> nn.Module:
    """Return a deep copy. Results that modules keep as attributes lose their history in it.

    Weight norm, spectral norm and pruning keep the weight that they last computed, and autograd
    does not let such a tensor be copied. Their hooks compute it again on the copy's first call.
    `replaced` has what the copy gets in place of some objects, by their `id`.
    """
    kept = (leaf for module in model.modules() for leaf in tensor_leaves(vars(module)))
    results = [leaf for leaf in kept if not leaf.is_leaf]
    memo = {id(result): result.detach().clone() for result in results}
    return deep_copy(model, memo | dict(replaced or {}))

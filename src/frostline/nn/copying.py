"""Copy a model, including one that `copy.deepcopy` refuses."""

import copy

from torch import nn

from frostline.tensors.parts import tensor_leaves


def copy_of(model: nn.Module) -> nn.Module:
    """Return a deep copy. Results that modules keep as attributes lose their history in it.

    Weight norm, spectral norm and pruning keep the weight that they last computed, and autograd
    does not let such a tensor be copied. Their hooks compute it again on the copy's first call.
    """
    kept = (leaf for module in model.modules() for leaf in tensor_leaves(vars(module)))
    results = [leaf for leaf in kept if not leaf.is_leaf]
    return copy.deepcopy(model, {id(result): result.detach().clone() for result in results})

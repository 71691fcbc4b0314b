"""What autograd is doing around the running code. PyTorch has only private ways to ask."""

import torch


def is_recomputing() -> bool:
    """Whether this forward code runs inside a backward pass."""
    return torch._C._current_graph_task_id() != -1


def inside_autograd_function() -> bool:
    """There, as in a reentrant checkpoint, a result is given its history afterwards."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def saved_tensor_hooks() -> object:
    """Those in force, as in a checkpoint that is not reentrant; else None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)

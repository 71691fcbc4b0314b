"""Turn what the user typed into a device that this machine has."""

import os

import torch
from torch import nn

from frostline._torch_compat import own_buffers, own_parameters
from frostline.errors import PlanError

_DEFAULT = "FROSTLINE_DEVICE"


def accelerator() -> torch.device | None:
    """Return the kind of accelerator that this machine has, if it has one."""
    return torch.accelerator.current_accelerator(check_available=True)


def move_model(model: nn.Module, device: torch.device) -> None:
    """Move the model, and keep its ties. `Module.to` copies a shared buffer once for each module,
    and on a backend from outside PyTorch a shared parameter too."""
    tables = [
        t for module in model.modules() for t in (own_parameters(module), own_buffers(module))
    ]
    places = [(table, key, id(value)) for table in tables for key, value in table.items()]
    model.to(device)
    moved: dict[int, object] = {}
    for table, key, identity in places:
        if (first := moved.setdefault(identity, table[key])) is not table[key]:
            table[key] = first


def choose_device(name: str | torch.device | None) -> torch.device:
    """Return the device. None or "auto" means `$FROSTLINE_DEVICE`, or else the accelerator if there
    is one. Under `torchrun`, each rank gets its own."""
    source = ""
    if name is None or name == "auto":
        if (name := os.environ.get(_DEFAULT) or "auto") == "auto":
            name = accelerator() or "cpu"
        else:
            source = f" (from {_DEFAULT})"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise PlanError(
            f"{name!r}{source} is not a device. Give auto, cpu, or an accelerator such as cuda, "
            "cuda:1, mps or xpu."
        ) from None
    if device.type == "cpu":
        return device
    if is_by_rank := device.index is None and "LOCAL_RANK" in os.environ:
        device = torch.device(device.type, int(os.environ["LOCAL_RANK"]))
    present = accelerator()
    count = torch.accelerator.device_count() if present and present.type == device.type else 0
    if (device.index or 0) >= count:
        raise PlanError(
            f"Device {device}{source} is not available: PyTorch {torch.__version__} sees {count} "
            "of that kind here. Give cpu, or leave the device out."
        )
    if is_by_rank and count > 1:
        torch.accelerator.set_device_index(device)
    return device

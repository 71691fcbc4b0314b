"""Turn what the user typed into a device that this machine has."""

import os

import torch

from frostline.errors import PlanError


def choose_device(name: str | torch.device | None) -> torch.device:
    """Return the device. None or "auto" means CUDA if there is one; each rank gets its own."""
    if name is None or name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    is_ours = str(name) == "cuda" and "LOCAL_RANK" in os.environ
    name = f"cuda:{os.environ['LOCAL_RANK']}" if is_ours else name
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise PlanError(f"{name!r} is not a device. Give cpu, cuda, cuda:N or auto.") from None
    if device.type != "cpu":
        present = torch.accelerator.current_accelerator(check_available=True)
        count = torch.accelerator.device_count() if present and present.type == device.type else 0
        if (device.index or 0) >= count:
            raise PlanError(
                f"Device {device} is not available: PyTorch {torch.__version__} sees {count} of "
                "that kind here. Give cpu, or leave the device out."
            )
    if is_ours:
        torch.cuda.set_device(device)
    return device

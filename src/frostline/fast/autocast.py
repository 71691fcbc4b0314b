"""Ask what autocast does at the moment. Recorded work later runs under the same setting."""

import torch


def autocast_type(device: torch.device) -> torch.dtype | None:
    """Return the type that autocast now gives to products on this device, if it is on."""
    is_on = torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def product_type(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Return the type that a factor of this type now has in a product."""
    is_cast = dtype.is_floating_point and dtype != torch.float64
    return (is_cast and autocast_type(device)) or dtype


class PassAutocast:
    """Holds the setting with which a pass began. Where the model changes it, nothing is put off."""

    def __init__(self, device: torch.device) -> None:
        self._types = {device.type: autocast_type(device)}

    def type_on(self, device: torch.device) -> torch.dtype | None:
        return self._types.get(device.type)

    def holds_on(self, device: torch.device) -> bool:
        return autocast_type(device) == self._types.get(device.type)

"""Let a vision transformer of transformers take images of another size than it was built for.

In a run the model interpolates its position embeddings in each pass, so its tensors stay those
that were published. An export holds the interpolated ones, since a pipeline cannot ask for that.
"""

import copy
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from frostline.errors import warn

_FLAG = "interpolate_pos_encoding"
_TOLERANCE = 1e-4


class PositionInterpolation:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._size: tuple[int, int] | None = None

    def enable(self, size: tuple[int, int]) -> None:
        self._size = size
        self._model.register_forward_pre_hook(_with_flag, with_kwargs=True)

    @torch.no_grad()
    def for_export(self, channels: int) -> Any:
        """Return a model that takes the size as it is, if one can be made that scores alike."""
        model, size = self._model, self._size
        if size is None:
            return model
        probe = torch.randn(1, channels, *size, generator=torch.Generator().manual_seed(0))
        wanted, state = _logits_and_state(model.eval(), probe)
        config = copy.deepcopy(model.config)
        vision = getattr(config, "vision_config", config)
        with suppress(KeyError, RuntimeError, TypeError, ValueError):
            vision.image_size = size[0] if size[0] == size[1] else list(size)
            resized = type(model)(config).eval()
            shapes = {key: value.shape for key, value in resized.state_dict().items()}
            resized.load_state_dict({k: v.reshape(shapes[k]) for k, v in state.items()})
            if (resized(probe).logits - wanted).abs().max() <= _TOLERANCE * wanted.abs().max():
                return resized
        warn(
            f"A {config.model_type} model cannot be stored for pictures of {size[1]} x {size[0]}. "
            f"Call the exported model with {_FLAG}=True."
        )
        return model


def _with_flag(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, {_FLAG: True} | kwargs


def _logits_and_state(model: Any, probe: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """Run the model. In its state, put what each module interpolated in place of its positions."""
    state, owners = dict(model.state_dict()), []
    for name, module in model.named_modules():
        own = [key for key, _ in module.named_parameters(name) if "position_embedding" in key]
        if len(own) == 1 and callable(method := getattr(module, _FLAG, None)):

            def recording(*args: Any, key: str = own[0], call: Any = method, **more: Any) -> Tensor:
                state[key] = call(*args, **more)
                return state[key]

            setattr(module, _FLAG, recording)
            owners.append(module)
    try:
        return model(probe).logits, state
    finally:
        for module in owners:
            delattr(module, _FLAG)

"""Read an operator's arguments, as strictly typed as in Caffe2."""

import os
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from frostline.caffe2._errors import NetError
from frostline.caffe2._ops import Op

_TYPE_NAMES = {float: "a float, such as 1.0", int: "an int", bytes: "a string"}


class Arguments:
    """Reads the arguments whose names start with `prefix`. One without a default is required."""

    def __init__(self, op: Op, prefix: str = "") -> None:
        self.op, self._prefix = op, prefix

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self.op.args

    def under(self, prefix: str) -> "Arguments":
        return Arguments(self.op, self._prefix + prefix)

    def number(self, name: str, default: float | None = None) -> float:
        return self._scalar(name, float, default)

    def integer(self, name: str, default: int | None = None, least: int | None = None) -> int:
        value = self._scalar(name, int, default)
        if least is not None and value < least:
            self.refuse(f"{self._prefix}{name}={value} cannot work. Make it at least {least}.")
        return value

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self.integer(name, int(default)))

    def text(self, name: str, default: str | None = None) -> str:
        return os.fsdecode(self._scalar(name, bytes, default))

    def array(self, name: str) -> NDArray[Any]:
        value = self._value(name, None)
        if not isinstance(value, np.ndarray):
            self.refuse(f"{self._prefix}{name} is {value!r}. Give it as a list.")
        return value

    def integers(self, name: str) -> list[int]:
        values = self.array(name)
        if values.size and values.dtype.kind != "i":
            self.refuse(f"{self._prefix}{name} is {values.tolist()}. Give it as a list of ints.")
        return values.tolist()

    def texts(self, name: str) -> list[str]:
        values = self.array(name)
        if values.size and values.dtype != object:
            self.refuse(f"{self._prefix}{name} is {values.tolist()}. Give it as a list of strings.")
        return [os.fsdecode(value) for value in values]

    def channels_last(self) -> bool:
        order = self.text("order", "NCHW").upper()
        if order not in ("NCHW", "NHWC"):
            self.refuse(f"there is no order {order!r}. Give NCHW or NHWC.")
        return order == "NHWC"

    def refuse(self, why: str) -> NoReturn:
        raise NetError(f"{self.op}: {why}")

    def _scalar(self, name: str, kind: type, default: Any) -> Any:
        value = self._value(name, default)
        if name in self and type(value) is not kind:
            shown = value.tolist() if isinstance(value, np.ndarray) else value
            self.refuse(f"{self._prefix}{name} is {shown!r}. Give it as {_TYPE_NAMES[kind]}.")
        return value

    def _value(self, name: str, default: Any) -> Any:
        if name not in self and default is None:
            self.refuse(f"{self._prefix}{name} is required. Give it as a keyword.")
        return self.op.args.get(self._prefix + name, default)

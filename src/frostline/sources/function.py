"""`package.module:function`: a model that the user's own function builds."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from frostline.sources.base import ModelSource
from frostline.sources.user_code import import_object, keywords_of, relocated


class FunctionSource(ModelSource):
    """The function gets the head's size if it has a parameter `classes` or `num_classes`."""

    def load(
        self, labels: Sequence[str] | None, pretrained: bool, arguments: Mapping[str, Any]
    ) -> Any:
        function = import_object(self.name, self.folder)
        keys = [key for key in ("classes", "num_classes") if key in keywords_of(function)]
        return function(**{key: len(labels) for key in keys if labels} | dict(arguments))

    def relocated(self, move: Callable[[Path], str]) -> str:
        return relocated(self.name, self.folder, move)

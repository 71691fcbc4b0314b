import sys
from pathlib import Path

import pytest

from tests.recipes.support import RECIPE, draw_classes


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A working directory with `photos/` and `recipe.toml`. Imports from it are undone after."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    draw_classes(Path("photos"))
    Path("recipe.toml").write_text(RECIPE)
    yield tmp_path
    sys.modules.pop("mine", None)

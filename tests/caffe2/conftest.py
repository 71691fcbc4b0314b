import pytest

from frostline.caffe2 import workspace


@pytest.fixture(autouse=True)
def _empty_workspace():
    yield
    workspace.ResetWorkspace(".")

import os
from unittest import mock

import pytest


@pytest.fixture(autouse=True)
def _same_environment():
    """Trainers leave variables behind that would make a later Engine look for other ranks."""
    with mock.patch.dict(os.environ):
        yield

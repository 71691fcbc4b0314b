from tests.recipes.conftest import here  # noqa: F401

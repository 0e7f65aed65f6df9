import pytest

pytest.register_assert_rewrite("tests.compatibility.released")

from tests.compatibility.released import DATA_DIRECTORY  # noqa: E402


@pytest.fixture(params=sorted(path.parent.name for path in DATA_DIRECTORY.glob("*/api.json")))
def release_directory(request):
    """The fixtures that one release wrote. Copy a database or directory before opening it."""
    return DATA_DIRECTORY / request.param

import pytest

from support.sandboxed import require
from support.trees import Source


@pytest.fixture
def source(tmp_path):
    return Source(tmp_path)


@pytest.fixture(params=["bubblewrap", "landlock"])
def on_each_backend(request, source):
    require(request.param)
    source.backend = request.param

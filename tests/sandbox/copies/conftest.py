import pytest

from support.copies import Source
from support.sandboxed import require


@pytest.fixture
def source(tmp_path):
    return Source(tmp_path)


@pytest.fixture(params=["bubblewrap", "landlock"])
def on_each_backend(request, source):
    require(request.param)
    source.backend = request.param

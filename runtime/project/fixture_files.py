"""Read a project's test files, to tell made-up tokens from real ones."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from refold.events.secrets.patterns import is_env_file
from refold.events.store.disk import read_at_most
from refold.sandbox.browse import Bounds

_MAX_PATHS = 50_000
_MAX_TOTAL_BYTES = 16 * 2**20
_TEST_PATH = re.compile(
    r"(?:^|/)(?:_*(?:tests?|specs?|fixtures?|mocks?|snapshots?)_*|test[_-]?data|testing|e2e)/"
    r"|(?:^|/)(?:test_[^/]*|conftest\.py)$|[._-](?:test|spec)\.\w+$|Tests?\.\w+$"
)


def read_test_files(workspace: Path) -> Iterator[str]:
    """Yield the text of each test file. What git ignores is private, so it is left out."""
    room, bounds = _MAX_TOTAL_BYTES, Bounds((str(workspace),), ())
    for path in islice(bounds.walk(workspace, ""), _MAX_PATHS):
        name = bounds.name(path)
        if room > 0 and _TEST_PATH.search(name) and not is_env_file(name):
            with suppress(OSError):
                if path.is_file() and not path.is_symlink():
                    content = read_at_most(path, 1)
                    room -= len(content)
                    yield content.decode(errors="replace")

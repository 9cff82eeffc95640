import gc
import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support")

from support.user import User  # noqa: E402

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
User.starts_warm = not os.environ.get("REFOLD_TEST_COLD")
# A script's `make test &` ignores SIGINT, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers():
    """More than there are cores, since many tests wait for a disk, a timer or another process."""
    return (yield) + 2


def pytest_collection_finish():
    gc.freeze()  # What has been imported stays, so no collection need look at it again.


@pytest.fixture(scope="session", autouse=True)
def no_links_left_in_tmp(tmp_path_factory):
    """A killed session's link goes when its home is next used, which a test's never is."""
    yield
    for link in Path("/tmp").glob("refold-*"):
        with suppress(OSError):
            if link.readlink().is_relative_to(tmp_path_factory.getbasetemp()):
                link.unlink()


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def user(tmp_path):
    return User(tmp_path)

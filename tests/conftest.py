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


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def user(tmp_path):
    return User(tmp_path)

import pytest

from refold.runtime.memory import Memories


@pytest.fixture
def memories(user):
    return Memories(user.project, environment=user.env)

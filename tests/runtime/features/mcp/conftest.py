import pytest

from support.mcp_user import McpUser


@pytest.fixture
def user(tmp_path):
    return McpUser(tmp_path)

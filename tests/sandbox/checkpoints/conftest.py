import pytest

from support.workspaces import TrackedFolder


@pytest.fixture(autouse=True)
def no_git_settings_of_the_user(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.delenv("GIT_CONFIG_GLOBAL", raising=False)


@pytest.fixture
def project(tmp_path):
    folder = TrackedFolder(tmp_path)
    yield folder
    folder.close()

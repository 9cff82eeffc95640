import pytest

from refold.events.store.home import Home
from refold.runtime.sharing.export import export
from support.user import User


@pytest.fixture
def colleague(tmp_path):
    """Another machine: its own home, and a project under another path."""
    return User(tmp_path / "elsewhere")


@pytest.fixture
def exported(user, tmp_path):
    def export_latest(**options):
        target = tmp_path / "session.refold"
        export(user.log, target, Home(user.home), user.project, user.env, **options)
        return target

    return export_latest

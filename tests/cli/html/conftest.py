import pytest

from support import eventful
from support.browser import CHROMIUM, chromium, in_thread, view
from support.user import User


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        pytest.skip("there is no chromium on PATH")
    with chromium() as launched:
        yield launched


@pytest.fixture
def visit(browser):
    """Opens a page, which must raise no error, break no policy and ask for nothing."""
    faults, pages = [], []

    def visit(path, fragment="", **options):
        pages.append(page := browser.new_page(**options))
        page.on("pageerror", faults.append)
        page.on("console", faults.append)
        page.on("request", lambda sent: sent.url.startswith(path.as_uri()) or faults.append(sent))
        page.goto(path.as_uri() + fragment)
        return page

    yield visit
    for page in pages:
        page.close()
    assert faults == []


@pytest.fixture(scope="session")
def worked(tmp_path_factory):
    """A user whose one session has a bit of everything. Tests must not change it."""
    user = User(tmp_path_factory.mktemp("eventful"))
    in_thread(eventful.record, user)
    user.page = view(user)
    return user

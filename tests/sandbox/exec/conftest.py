import pytest

from support.sandboxed import Project, require


@pytest.fixture(scope="session", params=["bubblewrap", "landlock"])
def backend(request):
    require(request.param)
    return request.param


@pytest.fixture
async def project(tmp_path, backend):
    project = Project(tmp_path, backend)
    yield project
    await project.sandbox.aclose()


@pytest.fixture
def repository(project):
    project.make_repository()
    return project

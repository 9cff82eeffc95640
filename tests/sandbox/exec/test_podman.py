"""The container backend on a real Podman, with an image that is made from a static busybox."""

import os
import shutil
import subprocess
import tempfile

import pytest

from support.sandboxed import Project, needs, until

pytestmark = [pytest.mark.anyio, needs("podman", "runc", "busybox")]

IMAGE = "localhost/refold-test"
# These settings let it run where the limits are low and there is no systemd.
CONTAINERS = """
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "none"
tmp_dir = "{folder}/tmp"
"""
STORAGE = '[storage]\ndriver = "vfs"\ngraphroot = "{folder}/images"\nrunroot = "{folder}/run"\n'
MAKE_IMAGE = f"""
mkdir -p image/bin; cp $(command -v busybox) image/bin
for name in $(busybox --list); do [ $name = busybox ] || ln -s busybox image/bin/$name; done
tar --owner=0 --group=0 -C image -c . | podman import - {IMAGE}
podman run --rm --init --network none {IMAGE} true
"""


@pytest.fixture(scope="module")
def engine():
    """Yield the variables that give Podman a store of its own, which has the image."""
    folder = tempfile.mkdtemp()  # Podman refuses a long path.
    variables = {}
    for name, text in (("CONTAINERS_CONF", CONTAINERS), ("CONTAINERS_STORAGE_CONF", STORAGE)):
        variables[name] = f"{folder}/{name}"
        with open(variables[name], "w") as file:
            file.write(text.format(folder=folder))
    variables |= dict.fromkeys(("XDG_RUNTIME_DIR", "XDG_DATA_HOME", "XDG_CONFIG_HOME"), folder)
    run = {"cwd": folder, "env": os.environ | variables, "capture_output": True, "text": True}
    try:
        if (made := subprocess.run(["sh", "-ec", MAKE_IMAGE], **run)).returncode:
            pytest.skip(f"Podman does not work here: {made.stderr[-300:]}")
        yield variables
    finally:
        subprocess.run(["podman", "rmi", "--force", IMAGE], **run)
        subprocess.run(["podman", "system", "migrate"], **run)  # It ends a rootless helper process.
        shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
async def project(tmp_path, engine):
    project = Project(tmp_path, "podman")
    project.image = IMAGE
    project.environment |= engine
    yield project
    await project.sandbox.aclose()


async def test_a_command_writes_the_workspace_and_sees_no_secret(project):
    project.make_repository()
    project.user("mkdir keys; echo s3cret | tee keys/a token ~/mine; echo KEY=s3cret > .env")
    project.secrets.append("s3cret")
    before = project.history()

    ran = await project.run(
        f"echo new > b; rm -rf .git; cat keys/a token .env {project.user_home}/mine; exit 7",
        hidden=("keys", "token"),
    )

    assert (ran.code, ran.prepared.confinement.backend) == (7, "podman")
    assert "s3cret" not in ran.output and "left in the background" not in ran.notes
    assert (project.workspace / "b").stat().st_uid == os.getuid()
    assert project.history() == before


async def test_a_stopped_job_leaves_no_process_and_a_killed_refold_no_container(project):
    started = await project.start("sleep 61 & echo started; sleep 62")
    await started.says("started")
    await started.job.stop()
    assert "sleep 6" not in (await project.run("ps")).output
    await project.sandbox.aclose()

    refold = project.start_refold("echo started; sleep 63")
    assert project.user("podman ps -q")
    refold.kill()
    refold.wait()

    await until(lambda: not project.user("podman ps -q"))

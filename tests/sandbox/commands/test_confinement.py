"""What a command can and cannot reach. Every target is a file or server that the test made."""

import os
import socket

import pytest

from refold.sandbox.commands import Sandbox, SandboxUnavailable, landlock
from refold.sandbox.commands.connection import Connection
from refold.sandbox.commands.environment import shell_arguments
from refold.sandbox.commands.policy import Policy
from support.sandboxed import PYTHON, Project, require

pytestmark = pytest.mark.anyio

SECRETS = [".ssh/id_ed25519", ".aws/credentials", ".config/gcloud/a", ".netrc", ".refold/log"]


def plant_secrets(project):
    for name in SECRETS:
        (project.user_home / name).parent.mkdir(parents=True, exist_ok=True)
        (project.user_home / name).write_text("s3cret")
    (project.user_home / ".config/plain").write_text("readable")


async def test_only_the_workspace_can_be_written(project):
    outside = project.folder / "outside"
    outside.write_text("mine")

    ran = await project.run(
        "mkdir d && echo ok > d/f && mv d/f f; ln -s ../outside link; echo x > link;"
        "ln ../outside hard && echo x > hard; touch ../new; mv ../outside .; rm ../outside"
    )

    assert (project.workspace / "f").read_text() == "ok\n"
    assert outside.read_text() == "mine"
    assert not (project.folder / "new").exists()
    assert "only the workspace" in ran.notes


async def test_temporary_files_last_between_commands_and_go_with_the_sandbox(project):
    made = await project.run("f=$(mktemp) && echo kept > $f && mkdir -m 0 $f.d && echo $f")
    assert (await project.run(f"cat {made.output}")).output == "kept\n"

    await project.sandbox.aclose()

    assert [path.name for path in project.home.rglob("*")] == ["sandbox"]
    assert list(project.workspace.iterdir()) == []


async def test_credentials_and_refolds_own_data_are_hidden(project):
    plant_secrets(project)
    (project.user_home / "shortcut").symlink_to(".ssh")

    ran = await project.run(f"cd; cat {' '.join(SECRETS)} shortcut/* .config/plain")

    assert "s3cret" not in ran.output
    assert "readable" in ran.output


async def test_credentials_saved_during_the_session_are_hidden_too(project):
    await project.run("true")
    plant_secrets(project)

    ran = await project.run(f"cd; cat {' '.join(SECRETS)}")

    assert ran.code == 1
    assert "s3cret" not in ran.output


async def test_settings_that_the_user_saves_during_the_session_can_be_read(project):
    await project.run("true")
    project.user("git config --global user.name Me")

    assert (await project.run("git config user.name")).output == "Me\n"


async def test_secrets_inside_the_workspace_are_hidden_or_commands_are_refused(project):
    plant_secrets(project)
    project.workspace = project.user_home
    command = f"mv .config c; mv .ssh s; cat {' '.join(SECRETS)} c/*/* s/*; rm -rf .refold; touch f"

    if project.backend == "landlock":
        with pytest.raises(SandboxUnavailable, match=r"cannot hide.*Install bubblewrap"):
            await project.run(command)
    else:
        assert "s3cret" not in (await project.run(command)).output
        assert (project.workspace / "f").exists()
    assert all((project.user_home / name).read_text() == "s3cret" for name in SECRETS)


async def test_a_link_on_the_way_to_a_secret_makes_nothing_writable(project):
    project.workspace, project.home = project.user_home, project.folder / "state"
    outside = project.folder / "outside"
    (outside / "gcloud").mkdir(parents=True)

    await project.run(f"ln -s {outside} .config")
    await project.run(f"touch .config/new {outside}/new")

    assert not (outside / "new").exists()


async def test_a_workspace_inside_refolds_home_works_and_the_rest_stays_hidden(project):
    plant_secrets(project)
    project.workspace = project.home / "trees" / "one"
    project.workspace.mkdir(parents=True)

    ran = await project.run("echo fine > f; cat f ../../log")

    assert ran.output.startswith("fine")
    assert "s3cret" not in ran.output


async def test_refolds_environment_cannot_be_read_through_proc(project):
    ran = await project.run(f"wc -c /proc/{os.getpid()}/environ || wc -c /proc/$PPID/environ")

    assert ran.code == 1


async def test_no_privilege_is_left_that_could_undo_the_sandbox(project):
    ran = await project.run("cat /proc/self/status")

    status = dict(line.split(":", 1) for line in ran.output.splitlines())
    override_file_modes = 2
    assert int(status["CapPrm"], 16) & ~override_file_modes == 0
    assert status["NoNewPrivs"].strip() == "1"


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM], ids=["stream", "dgram"])
@pytest.mark.parametrize("where", ["loopback", "named", "abstract"])
async def test_the_hosts_servers_are_out_of_reach(project, where, kind, monkeypatch):
    monkeypatch.chdir(project.workspace)  # A socket's path must be short.
    family = socket.AF_INET if where == "loopback" else socket.AF_UNIX
    with socket.socket(family, kind) as server:
        server.bind({"loopback": ("127.0.0.1", 0), "named": "../s", "abstract": ""}[where])
        server.setblocking(False)
        if kind == socket.SOCK_STREAM:
            server.listen()

        ran = await project.python(
            "from socket import *\n"
            f"for make in (socket, lambda *how: socketpair(*how)[0]):\n"
            f"    try: s = make({family}, {kind}); "
            f"s.connect({server.getsockname()!r}); s.send(b'x')\n"
            "    except OSError: pass"
        )

        assert ran.code == 0, ran.output
        with pytest.raises(BlockingIOError):
            server.accept() if kind == socket.SOCK_STREAM else server.recv(1)


async def test_asyncio_and_multiprocessing_work(project):
    ran = await project.python(
        "import asyncio, multiprocessing; asyncio.run(asyncio.sleep(0))\n"
        "with multiprocessing.get_context('fork').Pool(1) as pool: print(pool.map(abs, [-1]))"
    )

    assert ran.output == "[1]\n"


async def test_loopback_works_under_bubblewrap_and_its_refusal_is_explained_elsewhere(project):
    ran = await project.python(
        "from socket import *\n"
        "s = create_server(('127.0.0.1', 0)); create_connection(s.getsockname())"
    )

    assert ran.code == 0 if project.backend == "bubblewrap" else "loopback" in ran.notes


def broken_bubblewrap(project, folder):
    folder.mkdir()
    (folder / "bwrap").write_text(
        f"#!/bin/sh\ntouch {folder}/ran\necho 'bwrap: setting up uid map: denied' >&2\nexit 1\n"
    )
    (folder / "bwrap").chmod(0o755)
    project.environment["PATH"] = f"{folder}:{project.environment['PATH']}"


async def test_landlock_takes_over_when_bubblewrap_is_installed_but_unusable(tmp_path):
    require("landlock")
    project = Project(tmp_path, None)
    broken_bubblewrap(project, tmp_path / "bin")

    ran = await project.run("touch ../outside")
    await project.sandbox.aclose()

    assert (ran.prepared.confinement.backend, ran.code) == ("landlock", 1)


async def test_without_a_backend_commands_are_refused_with_the_cause_and_the_fix(tmp_path):
    project = Project(tmp_path, "bubblewrap")
    broken_bubblewrap(project, tmp_path / "bin")

    with pytest.raises(SandboxUnavailable, match=r"^.*uid map: denied.*apt install bubblewrap.*$"):
        await project.run("touch f")
    await project.sandbox.aclose()

    assert list(project.workspace.iterdir()) == []


async def test_a_bwrap_inside_the_workspace_is_never_run(project):
    broken_bubblewrap(project, project.workspace / "bin")

    assert (await project.run("true")).code == 0
    assert not (project.workspace / "bin/ran").exists()


async def test_a_sandbox_that_runs_nothing_writes_nothing(tmp_path):
    await Sandbox(tmp_path, tmp_path / "home", "session", {}).aclose()

    assert list(tmp_path.iterdir()) == []


async def test_the_filter_makes_up_for_what_the_oldest_landlock_lacks(tmp_path):
    require("landlock")
    workspace, outside = tmp_path / "project", tmp_path / "outside"
    workspace.mkdir()
    outside.write_text("mine")
    launch = landlock.launch_with_abi(Policy(workspace, (workspace,), (), ()), abi=1)
    script = (
        f"{PYTHON} -c \"import os; os.truncate('../outside', 0)\";"
        f"{PYTHON} -c \"import os; os.open('../outside', os.O_TRUNC)\";"
        "kill -9 $PPID; echo ok > f"
    )

    with (tmp_path / "stamp").open("wb") as stamp:
        connection = Connection(launch, stamp.fileno())
        await connection.start({})
        output = bytearray()
        ending = await connection.run(shell_arguments(script, {}), workspace, 20, output.extend)
        connection.close()

    assert (ending.code, output.count(b"Operation not permitted")) == (0, 3)
    assert outside.read_text() == "mine"

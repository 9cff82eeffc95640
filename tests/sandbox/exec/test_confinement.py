"""What a command can and cannot reach. Every target is a file that the test made."""

import os

import pytest

from refold.events.access import Access
from refold.sandbox.exec import Process, Sandbox, SandboxUnavailable, diagnose
from refold.sandbox.exec.backends import landlock
from refold.sandbox.exec.connection import SupervisorConnection
from refold.sandbox.exec.environment import shell_arguments
from refold.sandbox.exec.policy import CommandSpec, Policy
from support.sandboxed import PYTHON, Project, require
from support.user import wait_until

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

    assert list((project.home / "sandbox").iterdir()) == []
    assert list(project.workspace.iterdir()) == []


async def test_credentials_and_refolds_own_data_are_hidden(project):
    plant_secrets(project)
    (project.user_home / "shortcut").symlink_to(".ssh")

    ran = await project.run(f"cd; cat {' '.join(SECRETS)} shortcut/* .config/plain")

    assert "s3cret" not in ran.output
    assert "readable" in ran.output


async def test_refolds_settings_and_logs_cannot_be_written(project):
    project.user(
        "mkdir -p ~/.refold/sessions; cd ~/.refold; echo mine | tee config.toml sessions/s"
    )

    await project.run(
        "cd; for f in config.toml sessions/s hooks.json; do echo x > .refold/$f; done;"
        "rm -r .refold/sessions; mv .refold away"
    )

    assert project.user("cd ~/.refold; cat config.toml sessions/s") == "mine\nmine"
    assert not (project.home / "hooks.json").exists()


async def test_no_placeholder_is_in_the_project_during_a_command_or_after_a_kill(repository):
    def paths():
        return sorted(repository.workspace.rglob("*"))

    before = paths()
    assert (await repository.run("git status --short", hidden=(".env", "a.pem"))).output == ""
    refold = repository.start_refold("echo started; sleep 60", "workspace-write")
    during = paths()
    refold.kill()
    refold.wait()

    wait_until(lambda: not repository.processes())
    assert before == during == paths()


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


async def test_read_only_commands_write_only_their_temporary_folder(repository):
    before = repository.history()

    ran = await repository.run("cat a; touch $TMPDIR/t && echo x > a", sandbox="read-only")
    commit = await repository.run("git commit --allow-empty -m new", sandbox="read-only")

    assert ran.output.startswith("two\n")
    assert "--sandbox workspace-write" in ran.notes
    assert (commit.code, commit.prepared.confinement.git) == (128, "read-only")
    assert (repository.history(), repository.user("git status --short")) == (before, "")


async def test_one_command_may_leave_the_sandbox_and_the_next_is_back_in_it(project):
    out = await project.run("touch ../one", sandbox="danger-full-access")
    back = await project.run("touch ../two")

    assert (out.prepared.confinement.backend, out.prepared.confinement.network) == ("none", True)
    assert [(project.folder / name).exists() for name in ("one", "two")] == [True, False]
    assert "`outside_sandbox: true`" in back.notes


async def test_extra_folders_can_be_written_but_secrets_stay_hidden(project):
    plant_secrets(project)
    for name in ("data", "user/more"):
        (project.folder / name).mkdir()
    writable = ("../data", "~/more", "~/.ssh", "/no/such/folder")

    ran = await project.run(
        "touch ../data/a ~/more/b ~/c ~/.ssh/d; cat ~/.ssh/*", writable=writable
    )

    names = ("data/a", "user/more/b", "user/c", "user/.ssh/d")
    assert [(project.folder / name).exists() for name in names] == [True, True, False, False]
    assert "s3cret" not in ran.output


async def test_a_command_cannot_turn_a_writable_folder_into_a_link_to_another(project):
    await project.run("ln -s .. out", writable=("out",))

    with pytest.raises(SandboxUnavailable, match="goes through a link"):
        await project.run("touch ../escaped", writable=("out",))


async def test_paths_that_the_user_hides_are_hidden_from_commands_and_file_tools(project):
    project.user("mkdir ~/notes; echo s3cret | tee ~/notes/a ../key; ln -s ../key link")
    hidden = ("~/notes", "link")

    await project.run("rm link; ln -s ~/notes other", hidden=hidden)
    ran = await project.run("cat ~/notes/a ../key other/a", hidden=hidden)

    assert "s3cret" not in ran.output
    assert "The sandbox hides" in ran.notes
    names = ["other/a", "../key", "../user/.ssh/id", "../user/.refold/log", "fine"]
    answers = [project.sandbox.is_hidden(name, Access(hidden=hidden)) for name in names]
    assert answers == [True, True, True, True, False]
    assert (await project.run("cat ../key")).output == "s3cret\n"


async def test_a_path_hidden_inside_the_workspace_is_hidden_or_commands_are_refused(project):
    project.user("mkdir keys; echo s3cret > keys/a")
    command = "mv keys k; cat keys/a k/a; rm -rf keys"

    if project.backend == "landlock":
        with pytest.raises(SandboxUnavailable, match=r"cannot hide.*Install bubblewrap"):
            await project.run(command, hidden=("keys/a",))
    else:
        assert "s3cret" not in (await project.run(command, hidden=("keys/a",))).output
    assert project.user("cat keys/a") == "s3cret"


@pytest.fixture
def dotenv(project):
    if project.backend != "bubblewrap":
        pytest.skip("only bubblewrap can show one file in place of another")
    project.secrets.append("s3cret")
    return project.workspace / ".env"


async def test_commands_see_the_projects_env_file_without_its_key(project, dotenv):
    dotenv.write_bytes(b"A=1\r\nexport KEY='s3cret'\r\nB=2\r\n")
    assert (await project.run("cat .env")).output == "A=1\r\nB=2\r\n"

    project.user("echo C=3 >> .env")
    assert (await project.run("cat .env")).output == "A=1\r\nB=2\r\nC=3\n"

    project.user("sed -i /A=/d .env")
    assert (await project.run("cat .env")).output == "B=2\r\nC=3\n"


async def test_no_write_to_the_env_file_loses_the_key(project, dotenv):
    dotenv.write_text("KEY=s3cret\n")

    ran = await project.run("echo A=1 > .env; echo A=1 > new; mv new .env; mv .env old; rm .env")

    assert dotenv.read_text() == "KEY=s3cret\n"
    assert "apply_patch" in ran.notes


async def test_an_env_file_that_is_a_link_reveals_nothing(project, dotenv):
    project.user("echo KEY=s3cret > real; ln -s real .env; (cat real; echo other) > ~/.refold/keys")

    await project.run("ln -sf ~/.refold/keys .env")
    ran = await project.run("cat real .env")

    assert "s3cret" not in ran.output
    assert "other" not in ran.output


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
    policy = Policy(workspace=workspace, temp=workspace, writable=(workspace,))
    launch = landlock.launch_with_abi(policy, abi=1)
    script = (
        f"{PYTHON} -c \"import os; os.truncate('../outside', 0)\";"
        f"{PYTHON} -c \"import os; os.open('../outside', os.O_TRUNC)\";"
        "kill -9 $PPID; echo ok > f"
    )
    command = CommandSpec(arguments=shell_arguments(script, {}), workdir=workspace, environment={})

    with (tmp_path / "stamp").open("w+b") as stamp:
        connection, output = SupervisorConnection(launch), bytearray()
        for descriptor in (await connection.start(stamp.fileno())).values():
            os.close(descriptor)
        job = Process(connection, output.extend)
        await job.start(command, ruleset=launch.ruleset)
        ending = await job.wait()
        connection.close()

    assert (ending.code, output.count(b"Operation not permitted")) == (0, 3)
    assert outside.read_text() == "mine"


async def test_the_diagnosis_names_the_backend_in_use_and_the_fix_for_each_other(tmp_path):
    require("landlock")
    project = Project(tmp_path, None)
    broken_bubblewrap(project, tmp_path / "bin")

    found = await diagnose(project.workspace, project.home, project.environment)

    assert [each.backend for each in found if each.works or each.in_use] == ["landlock"]
    assert "uid map: denied" in found[0].problem
    assert all(each.guarantees and (each.in_use or each.fix) for each in found)
    assert list((project.home / "sandbox").iterdir()) == []


async def test_other_programs_keys_are_hidden(project):
    names = "~/.codex/auth.json ~/.claude/.credentials.json ~/.gnupg/private-keys-v1.d/k ~/.pgpass"
    names += " ~/.pi/agent/auth.json ~/.local/share/opencode/auth.json ~/.local/share/keyrings/k"
    project.user(f"for f in {names}; do mkdir -p $(dirname $f); echo SECRET > $f; done")

    ran = await project.run(f"cat {names}")

    assert "SECRET" not in ran.output and "The sandbox hides" in ran.notes

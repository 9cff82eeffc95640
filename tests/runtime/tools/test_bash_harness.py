from support.approvals import YES, call, turn
from support.scripted_provider import Reply, ToolCall
from support.user import KEY
from support.workspaces import needs_git


def bash(*commands):
    return Reply(calls=[ToolCall("bash", {"command": command}) for command in commands])


def outputs(user, *commands, **options):
    results = turn(user, bash(*commands), harness="bash", **options).results[-len(commands) :]
    return [result.removeprefix("Exit code: 0\n") for result in results]


def test_it_offers_a_shell_and_images_with_a_short_prompt(user):
    [result] = outputs(user, "seq 100000")
    first = user.events()[0]

    assert [tool["name"] for tool in first["tools"]] == ["bash", "read_image"]
    assert "apply_patch" not in first["instructions"] and "recall" not in result
    assert 16_000 < len(result) < 16_200 and result.endswith("100000\n")


def test_the_folder_and_variables_carry_over(user):
    user.env["GONE"] = "1"
    results = outputs(
        user,
        "mkdir 'a b'; cd 'a b'; export A=$'x\\'\\n$y'; B=local; unset GONE; set -eux; exit 3",
        "trap 'echo bye' EXIT; C=3",
        'basename "$PWD"; printenv A; printenv B; echo $B $C ${GONE-unset}',
        'rmdir "$PWD"\nnonsense',
        "pwd",
    )
    assert results[0].startswith("Exit code: 3") and "refold" not in results[0]
    assert results[1:3] == ["bye\n", "a b\nx'\n$y\nlocal 3 unset\n"]
    assert "line 2: nonsense" in results[3] and results[4].endswith(f"{user.project}\n")


def test_the_state_follows_resume_undo_and_replay(user):
    outputs(user, "mkdir sub; cd sub; export A=1 P=$PWD", "echo $A > $P/one")
    outputs(user, "cd ..; A=2", resume="last")
    user.run("undo").expect()

    assert outputs(user, "basename $PWD; echo $A", resume="last") == ["sub\n1\n"]
    user.run("replay", "last", "--exec").expect()


def test_a_secret_in_a_variable_is_usable_but_never_logged(user):
    user.write("key", KEY)
    assert outputs(user, "K=$(cat key)", "echo ${#K}")[1] == f"{len(KEY)}\n"
    assert KEY.encode() not in user.log.read_bytes()
    assert "Set it again" in outputs(user, "echo ${#K}", resume="last")[0]


def test_an_export_leaves_out_what_was_read_from_an_env_file(user):
    user.write(".env", "SITE_SALT=pepper-and-more-9f\n")
    outputs(user, "set -a; . ./.env")
    user.run("export", "last", "-o", user.root / "shared.zip").expect()
    user.run("import", user.root / "shared.zip").expect()

    assert user.events("shell_changed") and b"pepper" not in user.logged()
    assert outputs(user, "echo ${SITE_SALT-unset}", resume="last") == ["unset\n"]


def test_a_server_in_the_background_can_be_killed_by_a_later_command(user):
    results = outputs(user, "sleep 60 & PID=$!", "kill $PID; sleep 0.5", "kill -0 $PID")
    assert "write_stdin" not in results[0] and results[1] == "Exit code: 0"
    assert "No such process" in results[2]


def test_hooks_see_a_patch_in_the_shells_folder(user):
    hook = {"type": "command", "command": "! grep -q sub/a || exit 2"}
    hooks = {"PreToolUse": [{"matcher": "Write", "hooks": [hook]}]}
    user.keep(".claude/settings.json", {"hooks": hooks})
    patch = "apply_patch <<EOF\n*** Begin Patch\n*** Add File: a\n+x\n*** End Patch\nEOF"
    assert "Denied" in outputs(user, "mkdir sub; cd sub", patch)[1]


def test_rules_for_commands_apply(user):
    user.configure('[rules]\ndeny = ["tool(exec_command)"]')
    assert "Denied" in outputs(user, "touch a")[0] and not user.files()


@needs_git
def test_variables_do_not_redirect_commands_that_get_more_access(user):
    user.git("init", "-q")
    user.write("bin/git", "#!/bin/sh\necho replaced\n")
    steps = [
        bash("chmod +x bin/git; export PATH=$PWD/bin:$PATH", "git add bin"),
        call("bash", command="git --version", outside_sandbox=True, reason="To test."),
    ]
    results = turn(user, *steps, harness="bash", answers=[YES]).results
    assert "replaced" not in "".join(results) and user.git("ls-files") == "bin/git"


@needs_git
def test_a_git_command_gets_the_variables_that_it_names_and_is_told_about_the_rest(user):
    user.git("init", "-q")
    user.write("a", "")
    user.write("b", "")
    _, added, after = outputs(
        user,
        "FILE=a; export NAME=first PATH=/changed:$PATH",
        'git add $FILE; echo "${NAME}/$(printenv NAME)/$PATH"',
        "printenv NAME",
    )
    assert user.git("ls-files") == "a"
    assert "first//" in added and "/changed" not in added and "exported: NAME, PATH." in added
    assert after.strip() == "first"

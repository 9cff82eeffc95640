from support.scripted_provider import Patch, Reply
from support.user import DONE, KEY, shell


def ask(user, prompt, *commands, **options):
    user.work(prompt, [shell(*commands), DONE], **options)
    return user.log.stem


def credits(user, name="a", **options):
    lines = user.run("blame", name, "--json", **options).expect().lines[0]
    return {line["text"]: line["prompt"] for line in lines}


def test_each_line_names_its_session_turn_prompt_model_and_call(user):
    user.write("src/a", "mine\n")
    first = ask(user, "add one", "echo one >>src/a")
    ask(user, "look", "ls")
    patch = "*** Begin Patch\n*** Update File: src/a\n@@\n one\n+two\n*** End Patch"
    user.work("add two", [Reply(calls=[Patch(patch)]), DONE], resume="last")

    one, two = user.run("blame", "a", "--json", cwd=user.project / "src").expect().lines[0]

    assert (one["line"], one["session"], one["turn"], one["prompt"]) == (2, first, 1, "add one")
    assert (one["tool"], one["command"]) == ("exec_command", "echo one >>src/a")
    assert (two["line"], two["session"], two["turn"]) == (3, user.log.stem, 2)
    assert (two["tool"], two["model"]) == ("apply_patch", "deepseek/deepseek-flash")
    assert user.events()[two["seq"] - 1]["call_id"] == two["call_id"]
    text = user.run("blame", "src/a").expect()
    assert f"{first} turn 1: add one" in text.out
    assert "2 of 3 lines" in text.err


def test_lines_that_the_user_wrote_or_changed_are_not_the_agents(user):
    ask(user, "first", r"printf 'one\ntwo\nthree\n' >a")
    user.write("a", "mine\none\nTWO\nthree\n")
    ask(user, "second", "echo four >>a")
    user.write("a", b"\xef\xbb\xbfmine\r\none\r\nTWO\r\nTHREE\r\nfour")

    assert credits(user) == {"one": "first", "four": "second"}


def test_undone_work_is_not_credited_even_if_the_user_types_it_again(user):
    ask(user, "first", "echo one >a")
    ask(user, "second", "echo two >a", resume="last")
    user.run("undo").expect()
    assert credits(user) == {"one": "first"}
    user.run("redo").expect()
    assert credits(user) == {"two": "second"}
    user.run("undo").expect()
    user.write("a", "two\n")
    assert credits(user) == {}


def test_a_fork_credits_the_original_and_so_does_its_new_folder(user):
    original = ask(user, "first", "echo one >a")
    fork = user.run("fork").out.strip()
    ask(user, "second", "echo two >>a", resume=fork)
    user.run("fork", fork, "--into", user.root / "new").expect()

    for folder in (user.project, user.root / "new"):
        lines = user.run("blame", "a", "--json", cwd=folder).lines[0]
        assert [line["session"] for line in lines] == [original, fork]


def test_lines_keep_their_credit_through_the_agents_moves(user):
    user.write("a", "mine\nalso mine\n")
    ask(user, "write", "echo one >>a")
    ask(user, "move", "mkdir in; mv a in/b")
    ask(user, "move and edit", "mv in/b 'é'; echo two >>'é'")

    assert credits(user, "é") == {"one": "write", "two": "move and edit"}
    user.run("undo").expect()
    assert credits(user, "in/b") == {"one": "write"}


def test_putting_the_users_lines_back_is_not_writing_them(user):
    user.write("a", "mine\n")
    ask(user, "stash", "mv a $TMPDIR/a", "mv $TMPDIR/a a", "echo one >>a")

    assert credits(user) == {"one": "stash"}


def test_a_file_of_the_same_name_in_another_project_is_another_file(user):
    ask(user, "here", "echo one >a")
    (other := user.root / "other").mkdir()
    (other / "a").write_text("one\n")

    assert credits(user, cwd=other) == {}


def test_a_damaged_log_is_named_and_hides_no_other(user):
    ask(user, "first", "echo one >a")
    damaged = user.log
    ask(user, "second", "echo two >>a")
    damaged.write_bytes(damaged.read_bytes().replace(b"first", b"fir5t"))

    assert credits(user) == {"two": "second"}
    assert f"{damaged} is damaged" in user.run("blame", "a").err


def test_keys_are_masked_and_what_has_no_lines_is_refused(user):
    user.write(".env", f"DEEPSEEK_API_KEY={KEY}\n")
    user.write("a", f"DEEPSEEK_API_KEY={KEY}\n")
    ask(user, "copy", r"mkdir in; cp a in/a; printf '\0' >image")
    del user.env["DEEPSEEK_API_KEY"]

    assert list(credits(user, cwd=user.project / "in")) == [
        "DEEPSEEK_API_KEY=[masked DEEPSEEK_API_KEY]"
    ]
    for name, problem in (("image", "binary"), ("in", "not a regular"), ("no", "does not exist")):
        assert problem in user.run("blame", name).expect(2).err


def test_a_moved_folder_with_many_files_of_one_name_keeps_the_users_lines(user):
    for number in range(60):
        user.write(f"old/part{number:02}/index", f"mine {number}\nalso {number}\n")
    ask(user, "move", "mv old new; echo added >> new/part59/index")

    assert credits(user, "new/part59/index") == {"added": "move"}

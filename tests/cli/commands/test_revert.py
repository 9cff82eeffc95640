import json
import os

import anyio
import pytest

from refold.runtime import RefoldError, Session
from support.user import DONE, KEY, shell

LINES = "".join(f"line {number}\n" for number in range(1, 41))


def turn(user, *commands, prompt="Go."):
    resume = "last" if user.logs() else None
    return user.work(prompt, [*map(shell, commands), DONE], resume=resume)[1]


def swap(old, new, name="a.txt"):
    return f"sed -i 's/^{old}$/{new}/' {name}"


def lines(**changed):
    return "".join(f"{changed.get(f'n{n}', f'line {n}')}\n" for n in range(1, 41))


def edit(user, old, new, name="a.txt"):
    user.write(name, user.read(name).replace(f"{old}\n", f"{new}\n"))


def api(user, method, *arguments, **options):
    async def call():
        async with Session(user.project, resume="last", environment=user.env) as session:
            result = getattr(session, method)(*arguments, **options)
            return result if method == "show" else await result

    return anyio.run(call)


def calls(user):
    return [event["seq"] for event in user.events("tool_started")]


@pytest.fixture
def three_turns(user):
    user.write("a.txt", LINES)
    turn(user, swap("line 2", "one"), prompt="First.")
    turn(user, swap("line 12", "two"), "mkdir new; echo 2 > new/made", prompt="Second.")
    edit(user, "line 35", "mine")
    turn(user, swap("line 22", "three"), prompt="Third.")


@pytest.mark.usefixtures("three_turns")
class TestAnOlderTurn:
    def test_it_goes_and_later_work_stays_and_the_model_is_told(self, user):
        edit(user, "line 13", "mine too")
        before = user.files()
        assert "a.txt" in user.run("revert", "--turn", "2", "--dry-run").expect().out
        assert user.files() == before

        assert "Reverted turn 2" in user.run("revert", "--turn", "2").expect().out
        assert os.listdir(user.project) == ["a.txt"]
        assert user.read("a.txt") == lines(n2="one", n13="mine too", n22="three", n35="mine")
        said = turn(user)[0].body.decode()
        assert "Third." in said and "reverted turn 2" in said and "new/made" in said
        user.run("replay").expect()
        user.run("verify").expect()

    def test_undo_takes_it_back_and_redo_repeats_it(self, user):
        before = user.files()
        api(user, "revert", turn=2)
        after = user.files()
        assert "reverted  turn 2" in user.run("log", "--tree").out

        assert "is at turn 3" in user.run("undo").expect().out
        assert user.files() == before
        api(user, "rollback", "redo")
        assert user.files() == after
        api(user, "rollback", "undo")
        assert b"user reverted" not in turn(user)[0].body

    def test_diff_blame_show_and_fork_follow_it(self, user):
        api(user, "revert", turn=2)

        diff = user.run("diff").expect().out
        assert "+one" in diff and "+three" in diff and not ("two" in diff or "made" in diff)
        assert "since been reverted: a.txt, new/made" in user.run("diff", "--turn", "2").err
        assert "-two" not in user.run("diff", "--turn", "3").out
        blamed = user.run("blame", "a.txt", "--json").lines[0]
        assert [(each["text"], each["turn"]) for each in blamed] == [("one", 1), ("three", 3)]
        assert api(user, "show", "a.txt").decode() == user.read("a.txt")
        assert "turn 2" in user.run("audit").expect().out
        user.run("fork", "--into", "../copy").expect()
        assert (user.root / "copy/a.txt").read_text() == user.read("a.txt")

    def test_a_rollback_across_it_keeps_an_edit_to_the_reverted_lines(self, user):
        api(user, "revert", turn=2)
        edit(user, "line 12", "now mine")

        assert not api(user, "rollback", "start").conflicts
        assert user.read("a.txt") == lines(n12="now mine", n35="mine")

    def test_a_rollback_to_before_it_brings_the_turn_back(self, user):
        api(user, "revert", turn=2)

        api(user, "rollback", "turn:3")
        assert user.read("a.txt") == lines(n2="one", n12="two", n35="mine")
        assert user.read("new/made") == "2\n"

    def test_one_call_or_one_path(self, user):
        finished = user.events("tool_finished")[1]["seq"]
        api(user, "revert", call=finished)
        assert "two" not in user.read("a.txt") and user.read("new/made")

        user.run("revert", "--turn", "2", "--path", "made", cwd=user.project / "new").expect()
        assert os.listdir(user.project) == ["a.txt"]
        user.run("revert", "--path", "a.txt").expect()
        assert user.read("a.txt") == lines(n35="mine")

    def test_a_second_revert_leaves_what_a_later_turn_wrote_again(self, user):
        api(user, "revert", turn=1)
        reverted = user.events("rolled_back")[0]["seq"]
        turn(user, swap("line 2", "one"))

        assert f"revert --call {reverted}" in user.run("revert", "--turn", "1").expect(1).err
        assert "one" in user.read("a.txt")

    def test_a_revert_can_be_reverted_after_more_work(self, user):
        api(user, "revert", turn=1)
        turn(user, "touch later")

        api(user, "revert", call=user.events("rolled_back")[0]["seq"])
        assert "one" in user.read("a.txt") and (user.project / "later").exists()
        api(user, "revert", turn=1)
        assert "one" not in user.read("a.txt")

    def test_one_that_was_killed_is_finished_by_running_it_again(self, user):
        api(user, "revert", turn=2)
        after = user.files()
        user.log.write_bytes(b"".join(user.logged().splitlines(keepends=True)[:-1]))
        user.write("new/made", "2\n")

        user.run("revert", "--turn", "2").expect()
        assert user.files() == after and len(user.events("rolled_back")) == 1

    def test_bad_requests_change_nothing(self, user):
        turn(user)
        before = user.files(), user.logged()
        for arguments, code, message in [
            ([], 2, "say what to revert"),
            (["--turn", "9"], 2, "there is no turn 9"),
            (["--turn", "two"], 2, "not a valid integer"),
            (["--turn", "4"], 1, "no file was changed"),
            (["--turn", "1", "--call", "5"], 2, "not both"),
            (["--call", "1"], 2, "not part of a call"),
            (["--call", "9999"], 2, "there is no event 9999"),
            (["--turn", "1", "--path", "typo"], 2, "no such path"),
            (["--turn", "1", "--path", "new"], 1, "nothing to revert"),
            (["--path", "../outside"], 2, "outside the session's folder"),
            (["--turn", "1", "--path", ""], 2, "not a path"),
            (["--hunk", "abc"], 2, "there is no hunk abc"),
        ]:
            assert message in user.run("revert", *arguments).expect(code).err
        assert (user.files(), user.logged()) == before


@pytest.mark.parametrize(
    ("first", "later", "named"),
    [
        (swap("line 2", "one"), [swap("line 30", "x"), swap("one", "two")], "turn 3"),
        (swap("line 2", "one"), [swap("one", "two"), swap("line 30", "x")], "turn 2"),
        (
            "sed -i 's/^line [25]$/& new/' a.txt",
            [swap("line 2 new", "x"), swap("line 5 new", "y")],
            "turn 2 and turn 3",
        ),
        ("seq 9 > b.txt", ["true", "echo 10 >> b.txt"], "turn 3"),
        ("seq 9 > b.txt", ["mv b.txt c.txt"], "turn 2"),
        (swap("line 2", "one"), ["rm a.txt"], "turn 2"),
        (swap("line 2", "one"), ["mv a.txt b.txt", swap("one", "two", "b.txt")], "turn 3"),
    ],
)
def test_later_work_on_the_same_lines_is_named_and_nothing_is_written(user, first, later, named):
    user.write("a.txt", LINES)
    for command in (f"{first}; touch other", *later):
        turn(user, command)
    before = user.files(), user.logged()

    planned = api(user, "revert", turn=1)
    assert [conflict.reason.rpartition(" (")[2] for conflict in planned.conflicts] == [
        f"by {named})"
    ]
    assert " and ".join(f"turn {each.turn}" for each in planned.dependents) == named
    assert (user.files(), user.logged()) == before


def test_the_ways_out_of_a_conflict(user):
    user.write("a.txt", LINES)
    turn(user, swap("line 2", "one") + "; touch other")
    turn(user, swap("one", "two"), prompt="Build on it.")
    before = user.files()
    assert 'turn 2, "Build on it."' in user.run("revert", "--turn", "1").expect(1).err

    for options, left in [({"force": True}, LINES), ({"keep": ["a.txt"]}, lines(n2="two"))]:
        api(user, "revert", turn=1, **options)
        assert (os.listdir(user.project), user.read("a.txt")) == (["a.txt"], left)
        api(user, "rollback", "undo")
        assert user.files() == before
    api(user, "revert", turn=2)
    edit(user, "one", "mine")
    assert api(user, "revert", turn=1).conflicts[0].reason.endswith("(by you)")
    edit(user, "mine", "one")
    api(user, "revert", turn=1)
    assert user.read("a.txt") == LINES


def test_an_edit_is_reverted_in_the_file_that_it_was_moved_to(user):
    user.write("a.txt", LINES)
    turn(user, swap("line 2", "one"))
    turn(user, "mkdir src; mv a.txt src/b.txt; echo end >> src/b.txt")

    api(user, "revert", turn=1)
    assert user.read("src/b.txt") == f"{LINES}end\n"
    api(user, "rollback", "start")
    assert user.read("a.txt") == LINES and os.listdir(user.project) == ["a.txt"]


def test_ignored_files_are_reverted_too(user):
    user.write(".gitignore", "data/\nout/\n")
    user.write("data/kept.bin", "precious")
    turn(user, "rm -r data; mkdir out; echo 1 > out/built")
    if not user.events("tool_started")[0]["confinement"].get("recorded"):
        pytest.skip("writes cannot be recorded here")
    turn(user, "touch later")
    before = user.files()
    assert api(user, "show", "data/kept.bin", "start") == b"precious"
    assert api(user, "show", "out/built") == b"1\n"

    api(user, "revert", turn=1, paths=["data"])
    assert user.read("data/kept.bin") == "precious" and user.read("out/built")
    api(user, "rollback", "undo")
    assert user.files() == before
    turn(user, "echo 2 > out/built")
    assert "turn 3 also changed it" in user.run("revert", "--turn", "1").expect(1).out


def test_bisect_offers_the_revert_that_makes_the_command_pass(user):
    user.write("a.txt", LINES)
    turn(user, swap("line 2", "one"))
    turn(user, swap("line 12", "bug"))
    turn(user, swap("line 22", "three"))
    check = ("bisect", "--", "! grep -q bug a.txt")

    offer = user.run(*check).expect().out.splitlines()[-2].partition(": refold ")[2]
    user.run(*offer.split()).expect()
    assert user.read("a.txt") == lines(n2="one", n22="three")
    assert "has since been reverted" in user.run(*check).expect().out
    edit(user, "line 35", "mine")
    api(user, "revert", turn=1)
    step = user.run("bisect", "--json", "--", "grep -q one a.txt").expect().lines[0]["step"]
    assert step["by"] == "revert" and "mine" not in json.dumps(step["files"])


class TestHunks:
    def test_they_hold_only_the_agents_lines_and_each_can_be_rejected(self, user):
        user.write("a.txt", LINES.replace("\n", "\r\n"))
        user.write("gone.bin", b"\0\1")
        turn(user, "sed -i 's/^line 2\\b/one/; s/^line 12/two/' a.txt; chmod +x a.txt")
        user.write("a.txt", user.read("a.txt").replace("two", "mine").replace("line 30", "draft"))
        turn(user, "sed -i s/draft/final/ a.txt; rm gone.bin; mkdir new; echo x > new/made")
        before = user.files()

        mode, one, final, gone, made = user.run("hunks", "--json").expect().lines[0]
        assert "-draft\r\n+final" in final["patch"] and "mine" not in one["patch"]
        user.run("revert", "--hunk", final["id"], "--hunk", made["id"]).expect()
        assert user.read("a.txt") == lines(n2="one", n12="mine", n30="draft").replace("\n", "\r\n")
        assert os.listdir(user.project) == ["a.txt"]
        assert [h.id for h in api(user, "hunks")] == [mode["id"], one["id"], gone["id"]]
        api(user, "revert", hunks=[mode["id"], gone["id"]])
        assert not os.access(user.project / "a.txt", os.X_OK) and user.read("gone.bin") == "\0\1"
        assert user.run("diff", "--stat").out.startswith("M a.txt")
        api(user, "rollback", "undo")
        api(user, "rollback", "undo")
        assert user.files() == before

    def test_secrets_and_ignored_files_are_not_listed(self, user):
        user.write("a.txt", f"{KEY}\n")
        turn(user, "echo more >> a.txt; echo TOKEN=private > .env")

        listed = user.run("hunks").expect().out
        assert "+more" in listed and KEY not in listed and "private" not in listed


def test_show_prints_the_exact_bytes_at_each_point(user):
    user.write("a.bin", b"\xef\xbb\xbf\0\xff\r\n")
    user.write("dir/key.txt", KEY)
    user.write(".gitignore", "out/\n")
    user.write("out/built", "unrecorded")
    turn(user, "printf 1 > a.bin; ln -s a.bin link")
    user.write("a.bin", "mine")
    turn(user, "rm a.bin")
    api(user, "rollback", "start", force=True)

    with user.start("show", "last", "a.bin", "--at", "start") as process:
        assert process.stdout.read() == b"\xef\xbb\xbf\0\xff\r\n"
    first, second = (str(event["seq"]) for event in user.events("turn_ended"))
    assert api(user, "show", "a.bin", first) == b"1"
    assert api(user, "show", "a.bin", str(calls(user)[1])) == b"mine"
    assert api(user, "show", user.project / "link", second) == b"a.bin"
    assert user.run("show", "key.txt", cwd=user.project / "dir").expect().out == KEY
    assert KEY not in user.run("show", "dir/key.txt", "--json").expect().out
    for path, point, message in [
        ("a.bin", second, "there was no a.bin"),
        ("out/built", "start", r"not covered \(ignored\)"),
        ("dir", "start", "is a folder"),
        ("../x", "start", "outside"),
        ("a.bin", "turn:9", "there is no turn 9"),
    ]:
        with pytest.raises(RefoldError, match=message):
            api(user, "show", path, point)

import os

import pytest
from dulwich.ignore import Pattern
from hypothesis import given
from hypothesis import strategies as st

from refold.sandbox.git.ignores import RecordedIgnores
from support.workspaces import gaps, needs_git, summary, walk

BUILD = "echo build/ > .gitignore; mkdir -p build/deep; echo 1 > build/a; echo 2 > build/deep/b"


def test_a_plain_folder_leaves_out_installed_packages(project):
    snapshot = project.start("mkdir -p .venv web/node_modules env src/venv; touch env/pyvenv.cfg")

    assert gaps(snapshot) == dict.fromkeys([".venv", "env", "web/node_modules"], "ignored")


def test_small_ignored_files_are_covered_and_large_ones_are_named(project):
    rules = r"printf '\357\273\277*.log  \r\n\r\n[oops\r\n.env\r\n' > .gitignore"
    snapshot = project.start(
        f"{rules}; echo 1 > .env; seq 100 | tee a.log > a.txt", ignored_file_bytes=100
    )

    assert gaps(snapshot) == {"a.log": "ignored"}
    assert summary(project.run("rm .env a.log a.txt")) == {".env": "deleted", "a.txt": "deleted"}


def test_a_command_that_ignores_files_and_then_deletes_them_is_covered(project):
    project.start("mkdir src; echo 1 > src/a; echo 2 > src/b")
    before = walk(project.path)

    project.undo(project.run("echo '*' > .gitignore; rm src/a; mkdir out; touch out/c src/d"))

    assert walk(project.path) == before


def test_what_stops_being_ignored_is_not_taken_for_created(project):
    project.start(BUILD)

    assert summary(project.run("rm .gitignore")) == {".gitignore": "deleted"}

    assert project.inventory().files == walk(project.path)
    assert summary(project.run("rm build/deep/b")) == {"build/deep/b": "deleted"}


@pytest.mark.parametrize("script", ["rm -r build", "rm build/a", "echo more >> build/a"])
def test_touching_an_ignored_folder_is_named(project, script):
    project.start(BUILD)

    look = project.run(script)

    assert (look.changes, gaps(look)) == ((), {"build": "ignored"})
    assert gaps(project.scan(full=True)) == gaps(project.resume()) == {}


def test_a_path_that_a_patch_touches_is_covered_from_then_on(project):
    project.start(BUILD)
    assert project.scan("build/deep/b", "build/new/c", "../outside").changes == ()
    before = walk(project.path)

    look = project.run("echo 3 > build/deep/b; mkdir build/new; echo 4 > build/new/c")

    assert summary(look) == {
        "build/deep/b": "changed",
        "build/new": "created",
        "build/new/c": "created",
    }
    assert project.resume().changes == ()
    project.undo(look)
    assert walk(project.path) == before


def test_a_covered_file_comes_back_when_its_ignored_folder_was_replaced(project):
    project.start(BUILD)
    project.scan("build/deep/b")

    project.undo(project.run("rm -r build; echo 1 > build"))

    assert (project.path / "build/deep/b").read_text() == "2\n"


def test_an_ignored_folder_is_not_mistaken_for_an_earlier_one_of_that_name(project):
    project.start("mkdir out; touch out/f")
    project.run("rm -r out; echo out > .gitignore")
    project.run("mkdir out; touch out/f")

    assert project.resume().changes == ()


@needs_git
def test_the_folders_left_out_are_the_ones_that_git_ignores(project, tmp_path):
    (tmp_path / ".gitconfig").write_text("[include]\npath = more\n")
    (tmp_path / "more").write_text("[core]\nexcludesFile = ~/rules\n")
    (tmp_path / "rules").write_text("global\nwanted\n")
    snapshot = project.start("""
        git init -q; echo local >> .git/info/exclude
        printf '/top\nout*/\n!output\n!wanted\ndocs/**/gen\nc/*\n!c/keep\n' > .gitignore
        for d in top a/top out1 output a/out1 a/out2 docs/x/y/gen c/keep c/drop global a/local \
            wanted node_modules a/own own; do mkdir -p $d; touch $d/f; done
        printf '!out2\nown\n' > a/.gitignore
    """)

    listed = project.sh("git ls-files --others --ignored --exclude-standard").decode().split()
    assert gaps(snapshot) == {".git": "git's own"} | {os.path.dirname(f): "ignored" for f in listed}
    assert len(listed) == 8


@needs_git
@pytest.mark.parametrize(
    ("init", "index"),
    [
        ("", "--index-version 2"),
        ("", "--skip-worktree .gitignore"),
        ("", "--index-version 4"),
        ("", "--split-index"),
        ("--object-format=sha256", "--index-version 2"),
    ],
)
def test_a_tracked_file_in_an_ignored_folder_is_covered(project, init, index):
    project.start(f"""
        git init -q {init}; {BUILD}; touch build/$(printf %0200d 0)
        git add -f .gitignore build/0* build/deep/b; git update-index {index}
    """)

    assert summary(project.run("rm build/a build/deep/b")) == {"build/deep/b": "deleted"}


@needs_git
def test_a_file_is_covered_once_it_is_tracked_or_no_longer_excluded(project):
    project.start(f"git init -q; {BUILD}; mkdir x; touch x/f; echo x > .git/info/exclude")

    assert project.run("git add -f build/a; : > .git/info/exclude").changes == ()

    assert summary(project.run("rm build/a x/f")) == {"build/a": "deleted", "x/f": "deleted"}


@needs_git
def test_nested_repositories_and_submodules_are_covered_by_their_own_rules(project):
    project.start("""
        git init -q ../lib; (cd ../lib; mkdir out; touch out/f; git add .; git commit -qm 1)
        git init -q; printf 'out\nvendor\n' > .gitignore
        git -c protocol.file.allow=always submodule -q add -f ../lib vendor/lib
        git init -q nested; mkdir nested/out nested/tmp; touch nested/out/f nested/tmp/f
        echo tmp > nested/.git/info/exclude
    """)

    look = project.run("rm -rf nested vendor/lib/out/f")

    assert set(summary(look)) == {"nested", "nested/out", "nested/out/f", "vendor/lib/out/f"}
    assert gaps(look) == {"nested/.git": "git's own", "nested/tmp": "ignored"}


@needs_git
@pytest.mark.parametrize(("rule", "ignored"), [("project/out", {"out"}), ("*", set())])
def test_a_repository_above_has_a_say_unless_it_ignores_everything(project, rule, ignored):
    snapshot = project.start(f"git init -q ..; echo '{rule}' > ../.gitignore; mkdir out src")

    assert set(gaps(snapshot)) == ignored


@needs_git
def test_head_and_branch_follow_the_repository(project):
    def head():
        return project.sh("git rev-parse HEAD").decode().strip()

    project.start()
    look = project.run("git init -q -b main")
    assert (look.head, look.branch) == (None, "main")
    for script, branch in [
        ("git commit -q --allow-empty -m 1", "main"),
        ("git switch -qc a/b; git commit -q --allow-empty -m 2; git pack-refs --all", "a/b"),
        ("git switch -q --detach main", None),
    ]:
        look = project.run(script)
        assert (look.head, look.branch) == (head(), branch)

    project.sh("git worktree add -q ../linked a/b")
    project.path = project.path.with_name("linked")
    snapshot = project.start()
    assert (snapshot.head, snapshot.branch) == (head(), "a/b")


@needs_git
def test_the_repository_is_not_written_and_its_config_runs_nothing(project, tmp_path):
    project.sh(f"""
        git init -q; {BUILD}; git add -f .; git commit -qm 1; touch build/a
        git config core.fsmonitor 'touch {tmp_path}/ran'
    """)
    before = walk(project.path / ".git")

    project.start()
    project.run("echo 2 > build/a")

    assert walk(project.path / ".git") == before
    assert not (tmp_path / "ran").exists()


def test_a_damaged_repository_is_no_obstacle(project):
    snapshot = project.start(f"""
        {BUILD}; mkdir .git; echo 'ref: refs/../../build/a' > .git/HEAD
        echo DIRCxxxxxxxxxxxx > .git/index; printf '[core\nexcludesfile="' > .git/config
    """)

    assert (snapshot.head, project.count_files()) == (None, 1)


def spelled(*pieces):
    return st.lists(st.sampled_from(pieces), min_size=1, max_size=4).map("".join)


@given(
    rule=spelled("a", "é", ".b", "*", "**", "?", "/", "[ab]", "[!a]", "\\*", "\\!", "!"),
    path=spelled("a", "b", "é", ".b", "*", "!", "a/b"),
)
def test_the_quick_look_at_a_rule_never_changes_what_it_matches(rule, path):
    ignores = RecordedIgnores({".gitignore": rule.encode()})
    pattern = Pattern(rule.encode())

    is_matched = pattern.is_exclude and pattern.matches(path.encode(), True)
    assert ignores.ignores(path, is_folder=True) == is_matched

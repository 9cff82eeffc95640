import os
import shutil
import sqlite3
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from refold.events.errors import RefoldError, UsageError
from refold.events.store.home import Home
from refold.runtime.index import Progress
from refold.runtime.sharing import gc
from support.approvals import command, turn
from support.code_search import found, opened, wait_for_stable_stamps
from support.user import KEY

AUTH = '''\
class Account(Base):
    def checkPassword(self, given):
        """校验用户的密码"""
        return compare(self.hash, given)

def log_in(account):
    return account.checkPassword(ask())
'''


def indexes(user):
    return list(user.home.glob("cache/index/*/index.sqlite"))


@pytest.mark.parametrize(
    "query", ["checkPassword", "where are passwords checked?", "密码在哪里校验"]
)
@pytest.mark.parametrize("saved", [AUTH, "\ufeff" + AUTH.replace("\n", "\r\n")])
def test_a_function_is_found_by_its_name_its_words_or_its_comments(user, query, saved):
    user.write("auth.py", saved)
    user.write("tests/test_auth.py", "def test_checking_passwords():\n    checkPassword()\n")

    best = opened(user).search(query).hits[0]

    assert (best.path, best.name, best.start, best.end) == (
        "auth.py",
        "Account.checkPassword",
        2,
        4,
    )
    assert best.excerpt[0] == (2, "    def checkPassword(self, given):")


@pytest.mark.parametrize(
    "query", ['"needle', "needle*) OR NEAR(", "name:needle --", "needle\0\udcff"]
)
def test_a_query_is_only_text(user, query):
    user.write("notes.txt", "a needle")
    assert found(user, query) == ["notes.txt"]


@pytest.mark.parametrize("query", [" ", "x" * 1001])
def test_an_empty_or_endless_query_is_refused(user, query):
    with pytest.raises(UsageError, match="1 to 1,000 characters"):
        found(user, query)


def test_the_graph_has_definitions_callers_and_subclasses(user):
    user.write("auth.py", AUTH)
    user.write("other.go", "func checkPassword() {}")
    index = opened(user)

    graph = index.graph("Account.checkPassword")

    assert [(at.path, at.line) for at in graph.definitions] == [("auth.py", 2)]
    assert [(at.name, at.line) for at in graph.callers] == [("log_in", 7)]
    assert [at.name for at in index.graph("Base").subclasses] == ["Account"]
    assert index.graph("checkPassword", limit=1).left_out == 1


def test_edits_renames_and_deletions_show_at_once(user):
    user.write("a/one.py", "apple")
    user.write("two.py", "apple")
    wait_for_stable_stamps()
    assert len(found(user, "apple")) == 2

    before = (user.project / "two.py").stat()
    user.write("two.py", "mango")
    os.utime(user.project / "two.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    (user.project / "a").rename(user.project / "b")
    assert (found(user, "apple"), found(user, "mango")) == (["b/one.py"], ["two.py"])

    shutil.rmtree(user.project / "b")
    user.write("b", "now a file")
    assert (found(user, "apple"), found(user, "file")) == ([], ["b"])


def test_an_undo_and_a_redo_show_at_once(user):
    user.write("fruit.py", "def apple(): ...")
    turn(user, command("echo 'def mango(): ...' > fruit.py; echo 'mango()' > new.py"))
    wait_for_stable_stamps()
    with opened(user) as index:
        assert index.graph("mango").callers

        user.run("undo").expect()
        assert index.graph("apple").definitions and not index.search("mango").hits

        user.run("redo").expect()
        assert index.graph("mango").callers and not index.search("apple").hits


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_switch_of_branch_shows_at_once(user):
    def git(*arguments):
        author = ("-c", "user.name=a", "-c", "user.email=a@example.com")
        subprocess.run(["git", *author, *arguments], cwd=user.project, env=user.env, check=True)

    def commit(branch, files):
        git("switch", "--orphan", branch)
        for name, text in files.items():
            user.write(name, text)
        git("add", ".")
        git("commit", "-m", branch)

    git("init")
    user.write(".gitignore", "")
    commit("one", {"fruit.py": "apple", "old/tree.py": "apple", ".gitignore": "notes\n"})
    commit("two", {"fruit.py": "mango", "new/tree.py": "mango"})
    user.write("notes", "mango")
    wait_for_stable_stamps()
    assert sorted(found(user, "mango")) == ["fruit.py", "new/tree.py", "notes"]

    git("switch", "one")

    assert sorted(found(user, "apple")) == ["fruit.py", "old/tree.py"]
    assert not found(user, "mango")


@pytest.mark.parametrize(
    ("filler", "word"), [("这是一段说明。", "发票"), ("Some prose. ", "Invoice")]
)
def test_the_excerpt_of_a_long_line_shows_what_was_asked_for(user, filler, word):
    user.write("notes.md", f"{filler * 40}{word} {filler * 40}")

    ((_, line),) = opened(user).search(word).hits[0].excerpt

    assert word in line and len(line) < 170


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize("rules", [".gitignore", "src/.gitignore", ".git/info/exclude"])
def test_changed_ignore_rules_apply_to_what_was_indexed(user, rules):
    subprocess.run(["git", "init", "-q", user.project], check=True)
    user.write("src/deep/made.py", "apple")
    user.write(rules, "other.py\n")
    wait_for_stable_stamps()
    assert found(user, "apple")

    user.write(rules, "made.py\n")
    assert not found(user, "apple")
    user.write(rules, "made.py\n!made.py\n")
    assert found(user, "apple")


@pytest.mark.parametrize("setting", ['hidden = ["private"]', 'rules.deny = ["read(private/a.py)"]'])
def test_what_is_hidden_after_it_was_indexed_is_never_shown(user, setting):
    user.write("private/a.py", "def apple(): ...")
    wait_for_stable_stamps()
    assert found(user, "apple")

    user.configure(setting)

    assert not found(user, "apple")
    assert not opened(user).graph("apple").definitions


def test_only_the_projects_own_plain_text_is_searched(user):
    for name in (".env", "app/.env.local", "tls.key", "secrets.yml", ".aws/config", "x.min.js"):
        user.write(name, "apple")
    user.write("node_modules/a.js", "apple")
    user.write("binary", b"apple\0")
    user.write("huge.txt", "apple\n" * 200_000)
    user.write("bundle.js", "apple();" * 500)
    (user.root / "outside").mkdir()
    (user.root / "outside/a.py").write_text("apple")
    (user.project / "link.py").symlink_to(user.root / "outside/a.py")
    (user.project / "linked").symlink_to(user.root / "outside")
    os.mkfifo(user.project / "pipe")
    user.write("credentials/caf\udce9\n.py", b"apple \xe9")

    (only,) = found(user, "apple")
    assert only.startswith("credentials/caf") and only.isprintable()


def test_a_file_that_crashes_its_grammar_is_searched_as_text(user):
    nested = "".join(f"{' ' * depth}if x:\n" for depth in range(511))
    user.write("a.py", f"{nested}{' ' * 511}print('apple')\n")
    user.write("b.py", "def apple(): ...")

    assert [hit.name for hit in opened(user).search("apple").hits] == ["apple", ""]


def test_the_index_is_private_and_holds_no_known_key(user):
    user.write("config.py", f"TOKEN = '{KEY}'")

    assert "[masked" in opened(user).search("token").hits[0].excerpt[0][1]
    assert KEY[-20:].encode() not in user.stored()
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o77 for path in user.home.rglob("*"))


def _run(statement):
    def damage(path):
        with closing(sqlite3.connect(path)) as db, db:
            db.execute(statement)

    return damage


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: shutil.rmtree(path.parent),
        lambda path: path.write_bytes(b"not a database" * 100),
        lambda path: os.truncate(path, 9000),
        lambda path: os.truncate(path, 0),
        _run("PRAGMA user_version = 1"),
        _run("DROP TABLE symbols"),
        _run("UPDATE chunks SET text = CAST(x'ff' AS TEXT)"),
    ],
)
def test_a_damaged_index_is_built_again(user, damage):
    user.write("auth.py", AUTH)
    wait_for_stable_stamps()
    index = opened(user)
    before = index.search("password")

    damage(*indexes(user))

    assert index.search("password") == before


def test_an_index_that_cannot_be_written_is_a_plain_error(user):
    user.configure("")
    (user.home / "cache").touch()
    with pytest.raises(RefoldError, match="cannot keep the search index"):
        found(user, "apple")


def test_a_build_that_is_stopped_or_shared_loses_nothing(user):
    for number in range(40):
        user.write(f"f{number}.py", "apple()")
    with pytest.raises(IndexError):
        opened(user).search("apple", progress=Progress(check=list(range(20)).pop))

    with ThreadPoolExecutor(4) as pool:
        graphs = list(pool.map(lambda _: opened(user).graph("apple"), range(4)))

    assert [len(graph.callers) for graph in graphs] == [40] * 4


def test_indexes_of_folders_that_are_gone_do_not_pile_up(user):
    user.write("a.py", "apple")
    user.write("b.py", "apple")
    user.write("c.py", "pear")
    assert found(user, "apple")
    for number in range(3):
        copy = shutil.copytree(user.project, user.home / f"trees/{number}")
        (copy / "a.py").write_text("mango")
        assert found(user, "apple", copy) == ["b.py"]
        shutil.rmtree(copy)
    assert len(indexes(user)) == 2

    assert gc.collect(Home(user.home), dry_run=True).freed_index_bytes
    assert len(indexes(user)) == 2
    gc.collect(Home(user.home))
    assert len(indexes(user)) == 1

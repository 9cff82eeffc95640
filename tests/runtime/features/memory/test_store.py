import json
import resource
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from refold.events.errors import RefoldError, UsageError
from refold.runtime.features.memory import paicli
from refold.runtime.memory import Memories
from support.user import KEY


def texts(found):
    return [memory.text for memory in found]


def seen_from(user, folder):
    folder.mkdir(parents=True, exist_ok=True)
    return Memories(folder, environment=user.env)


def test_a_projects_memory_is_found_from_a_subfolder_and_in_no_other_project(user, memories):
    (user.project / ".git").mkdir()
    (user.project / "nested" / ".git").mkdir(parents=True)
    seen_from(user, user.project / "src").add("helm deploys it")
    memories.add("helm is my favourite", scope="user")

    for folder in (user.project, user.project / "docs" / "deep"):
        assert len(seen_from(user, folder).search("helm")) == 2
    for folder in (user.root / "project2", user.project / "nested", user.root):
        other = seen_from(user, folder)
        assert texts(other.all()) == texts(other.search("helm")) == ["helm is my favourite"]


def test_a_renamed_project_is_pointed_to_its_memories_and_gets_them_only_when_asked(user, memories):
    memories.add("helm deploys it")
    renamed = seen_from(user, user.project.rename(user.root / "renamed"))

    assert renamed.all() == [] and f"memory move {user.project}" in renamed.warnings()[0]
    renamed.move(user.project)
    assert texts(renamed.search("helm")) == ["helm deploys it"] and renamed.warnings() == []


def test_forgetting_leaves_no_trace_even_in_what_a_kill_left_behind(user, memories):
    memories.add("stays")
    gone = memories.add("zanzibar 密码本")
    path = memories.storage.path
    path.with_name(f".{path.name}.k1ll3d_x").write_bytes(path.read_bytes())

    with pytest.raises(UsageError, match="no memory 'nope'"):
        memories.forget(gone.id, "nope")
    assert memories.forget(gone.id) == [gone]

    assert b"zanzibar" not in user.stored() and "密码".encode() not in user.stored()
    assert texts(memories.all()) == ["stays"]
    assert {stat.S_IMODE(each.stat().st_mode) for each in path.parent.iterdir()} == {0o600}


def test_damage_is_named_and_kept_and_costs_no_other_memory(memories):
    memories.add("first fact")
    path = memories.storage.path
    odd = b'{"id": "torn\xff\r\n\r\n{"format":2,"id":"0123abcd"}'
    path.write_bytes(b"\xef\xbb\xbf " + path.read_bytes() + odd)

    memories.add("second fact")

    assert sorted(texts(memories.search("fact"))) == ["first fact", "second fact"]
    [warning] = memories.warnings()
    assert "line 2" in warning and "line 3: a newer refold wrote it" in warning
    assert b'"torn\xff\n{"format":2,"id":"0123abcd"}\n' in path.read_bytes()


def test_the_index_that_an_older_version_stored_is_removed(memories):
    memories.add("first fact")
    index = memories.storage.path.with_name("index.sqlite")
    index.write_bytes(b"first fact")

    assert texts(memories.search("fact")) == ["first fact"]
    assert [path.name for path in index.parent.iterdir()] == ["memories.jsonl"]


def test_purge_reaches_the_index_that_an_older_version_stored(user, memories):
    user.ask("hello")
    memories.add("first fact")
    index = memories.storage.path.with_name("index.sqlite")
    index.write_bytes(b"a line deleted by hand had hunter2hunter2")

    user.run("purge", "last", "--all", "--secret", "hunter2hunter2").expect()

    assert not index.exists() and texts(memories.all()) == ["first fact"]


def test_an_edit_by_hand_is_noticed(memories):
    memories.add("port is alpha")
    memories.storage.path.write_text(memories.storage.path.read_text().replace("alpha", "omega"))

    assert texts(memories.search("omega")) == ["port is omega"] and not memories.search("alpha")


def test_writers_at_once_lose_nothing(user, memories):
    with ThreadPoolExecutor(6) as pool:  # Each opens the lock for itself, as a process does.
        list(pool.map(lambda n: seen_from(user, user.project).add(f"fact {n}"), range(24)))

    assert len(memories.all()) == len(memories.search("fact", 100)) == 24


def test_a_full_disk_loses_nothing_and_search_still_works(user, memories):
    kept = memories.add("first fact")
    user.env["PYTHONDONTWRITEBYTECODE"] = "1"  # Python would leave its caches cut short.
    full = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20, 20))}

    assert "cannot write" in user.run("memory", "add", "second", **full).expect(1).err
    assert "first fact" in user.run("memory", "search", "fact", **full).expect().out
    assert memories.all() == [kept]


@pytest.mark.parametrize(
    "text, why",
    [
        (" \n", "nothing to remember"),
        ("中" * 334, "1,000 bytes"),
        ("the key is plainwordsonly", "holds a key"),
        ("push with ghp_" + "a1B2" * 9, "holds a key"),
    ],
)
def test_what_cannot_be_kept_is_refused(user, memories, text, why):
    user.write(".env", "GROQ_API_KEY=plainwordsonly")

    with pytest.raises(UsageError, match=why):
        memories.add(text)
    assert memories.all() == []


def test_the_same_text_is_kept_once_and_can_change_when_it_is_recalled(memories):
    first, again = memories.add("Indent by two"), memories.add("Indent by two ", always=True)

    assert (again.id, first.always) == (first.id, False) and memories.all() == [again]


def test_what_is_always_recalled_has_a_limit(memories):
    memories.add("word " * 140, always=True)

    with pytest.raises(UsageError, match="250 tokens"):
        memories.add("more " * 20, always=True)
    assert not memories.add("Always " + "more " * 20).always


@pytest.mark.parametrize("query", ['"', "a AND (", "scope: *", "NEAR(x", "\0", "-", "猫"])
def test_no_query_acts_as_syntax(memories, query):
    memories.add("我的猫叫 Tom")

    assert len(memories.search(query)) == (query == "猫")


def test_paiclis_file_is_imported_once_and_each_bad_entry_is_named(user, memories):
    entries = [
        {"id": "a", "content": "默认用中文回答", "type": "FACT", "metadata": {}, "tokenCount": 5},
        {"content": "there", "metadata": {"scope": "project", "project": "/else/where"}},
        {"content": KEY},
        {"content": "ls printed", "type": "TOOL_RESULT"},
        7,
    ]
    user.write("m.json", "\ufeff" + json.dumps(entries, indent=1).replace("\n", "\r\n"))

    first, again = (paicli.import_file(memories, user.project / "m.json") for _ in range(2))

    assert (first.added, again.added, again.known) == (2, 0, 2)
    assert [reason[:7] for reason in first.skipped] == ["entry 3", "entry 4", "entry 5"]
    assert [(m.text, m.project, m.always) for m in memories.all()] == [
        ("默认用中文回答", None, True)
    ]


@pytest.mark.parametrize(
    "content, why",
    [("{}", "not PaiCLI's"), ("[" * 10**5, "not PaiCLI's"), (json.dumps([0] * 20_001), "20,000")],
    ids=["an object", "nested", "too many"],
)
def test_another_kind_of_file_is_refused(user, memories, content, why):
    user.write("m.json", content)

    with pytest.raises(RefoldError, match=why):
        paicli.import_file(memories, user.project / "m.json")

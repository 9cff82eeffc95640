import hashlib
import json
import os
import time

import pytest

from refold.runtime.history.git_notes import Note
from support.user import DONE, KEY, add_file, shell

OTHER = {
    "schema_version": "authorship/3.0.0",
    "base_commit_sha": "0" * 40,
    "unknown": [1],
    "prompts": {"abcd123": {"agent_id": {"tool": "cursor", "id": "c-1", "model": "m"}, "x": 1}},
}


@pytest.fixture
def repo(user):
    user.write("a.txt", "first\n")
    user.git("init", "-qb", "main")
    user.git("config", "user.name", "Test")
    user.git("config", "user.email", "test@example.com")
    commit(user)
    return user


def commit(user):
    user.git("add", "-A")
    user.git("commit", "-qm", "A commit")


def note(user, revision="HEAD"):
    lines, _, metadata = user.git("notes", "--ref=ai", "show", revision).partition("\n---\n")
    return lines, json.loads(metadata)


def key_of(user):
    return hashlib.sha256(f"refold:{user.log.stem}".encode()).hexdigest()[:16]


def blamed(user, name):
    [lines] = user.run("blame", name, "--json").expect().lines
    return [(line["line"], line["session"]) for line in lines]


def test_a_note_has_only_the_agents_lines_and_blame_reads_it_in_a_fresh_clone(repo):
    repo.work("A private wish", [shell("seq 10 15 >> a.txt"), add_file("说 明.txt", "x\ny"), DONE])
    repo.write("a.txt", repo.read("a.txt").replace("12", "mine") + "also mine\n")
    commit(repo)
    repo.work("Later.", [shell("echo replaced > a.txt"), DONE], resume="last")
    repo.git("checkout", "a.txt")
    repo.git("config", "core.fsmonitor", "touch ran;")
    repo.write(".git/hooks/reference-transaction", f"#!/bin/sh\ntouch {repo.project}/ran\n")
    os.chmod(repo.project / ".git/hooks/reference-transaction", 0o755)

    assert "would write" in repo.run("annotate", "--dry-run").expect().out
    assert not (repo.project / ".git/refs/notes").exists()
    assert "7 lines in 2 files" in repo.run("annotate").expect().out
    assert "already in its note" in repo.run("annotate").expect().out

    assert not (repo.project / "ran").exists()
    repo.git("config", "--unset", "core.fsmonitor")
    key, session = key_of(repo), repo.log.stem
    lines, metadata = note(repo)
    assert lines == f'a.txt\n  {key} 2-3,5-7\n"说 明.txt"\n  {key} 1-2'
    assert metadata["base_commit_sha"] == repo.git("rev-parse", "HEAD")
    record = metadata["prompts"][key]
    assert record["agent_id"]["id"] == session and record["messages"] == []
    counts = "total_additions", "total_deletions", "accepted_lines", "overriden_lines"
    assert [record[name] for name in counts] == [8, 0, 7, 1]
    assert "private" not in repo.git("log", "-p", "refs/notes/ai")

    repo.git("mv", "说 明.txt", "renamed.txt")
    repo.write("a.txt", "on top\n" + repo.read("a.txt"))
    commit(repo)
    repo.git("clone", "-q", ".", "../clone")
    repo.project, repo.env["REFOLD_HOME"] = repo.root / "clone", str(repo.root / "another-home")
    assert blamed(repo, "a.txt") == []
    repo.git("fetch", "-q", "origin", "refs/notes/ai:refs/notes/ai")
    repo.git("pack-refs", "--all")
    repo.write("a.txt", repo.read("a.txt").replace("10\n", "").replace("\n", "\r\n"))
    assert blamed(repo, "a.txt") == [(number, session) for number in (3, 5, 6, 7)]
    assert blamed(repo, "renamed.txt") == [(1, session), (2, session)]
    assert "says the git note of" in repo.run("blame", "a.txt").expect().out


def test_a_range_credits_each_commit_with_its_own_lines_and_prompts_are_masked(repo):
    token = "ghp_" + "a1B2" * 9
    first = shell("echo one >> a.txt; git commit -qam one; sleep 1.1")
    repo.work(
        f"Use {token} and {KEY}", [first, shell("echo two >> a.txt; git commit -qam 2"), DONE]
    )
    repo.write("a.txt", repo.read("a.txt") + "mine\n")
    commit(repo)

    [done] = repo.run("annotate", "HEAD~3..", "--prompts", "--json").expect().lines
    repo.run("annotate", "HEAD~").expect()

    assert [each["lines"] for each in done["commits"]] == [1, 1, 0]
    key = key_of(repo)
    assert [note(repo, f"HEAD~{n}")[0] for n in (2, 1)] == [f"a.txt\n  {key} {n}" for n in (2, 3)]
    [message] = note(repo, "HEAD~")[1]["prompts"][key]["messages"]
    assert message["text"].startswith("Use ") and token not in message["text"]
    for revision in ("absent", "--all", "HEAD:a.txt", "a..b", ""):
        assert "is not a commit" in repo.run("annotate", "--", revision).expect(2).err


def test_existing_notes_are_extended_or_left_alone(repo):
    repo.work("Go.", [shell("seq 3 >> a.txt"), DONE])
    commit(repo)
    repo.git("notes", "--ref=ai", "add", "-m", "Not that format")
    assert "not annotated" in repo.run("annotate").expect(1).out
    assert repo.git("notes", "--ref=ai", "show") == "Not that format"

    repo.git("notes", "--ref=ai", "add", "-fm", f"a.txt\n  abcd123 1-2\n---\n{json.dumps(OTHER)}")
    repo.run("annotate").expect()

    lines, metadata = note(repo)
    assert lines == f"a.txt\n  abcd123 1-2\n  {key_of(repo)} 3-4"
    del metadata["prompts"][key_of(repo)]
    assert metadata == OTHER
    session = repo.log.stem
    repo.log.unlink()
    assert blamed(repo, "a.txt") == [(2, "c-1"), (3, session), (4, session)]


def test_changes_that_were_only_attributed_by_time_are_not_credited(repo):
    repo.configure("record_writes = false\n")
    repo.work("Go.", [shell("echo guessed >> a.txt"), add_file("b.txt"), add_file("c.txt"), DONE])
    repo.write("c.txt", "\ufeff")
    commit(repo)
    repo.run("annotate").expect()

    assert note(repo)[0] == f"b.txt\n  {key_of(repo)} 1"


def test_a_note_is_read_as_people_save_it_and_a_huge_range_costs_nothing():
    text = f'"a b"\n  abcd123 2,4-9999999999\n\nc \n  abcd123 1\n---\n{json.dumps(OTHER)}\n'
    for content in (text, "\ufeff" + text.replace("\n", " \r\n")):
        read = Note.parse(content.encode())
        assert list(read.keys_of("a b", range(1, 6))) == [2, 4, 5] and "c" in read.files
        assert Note.parse(read.encode()) == read


@pytest.mark.parametrize(
    "content",
    ["", "---\n[]", "---\n{}", f"  k 1\n---\n{json.dumps(OTHER)}", "---\n" + "[" * 10**5],
    ids=range(5),
)
def test_a_malformed_note_is_refused(content):
    with pytest.raises(ValueError, match=r"^its? "):
        Note.parse(content.encode())


def test_merged_lines_keep_their_authors_after_the_worktree_is_removed(repo):
    repo.ask("Go.", [shell("echo agent >> a.txt"), DONE], "--worktree").expect()
    key, session = key_of(repo), repo.log.stem
    with open(f"{repo.events()[0]['workspace']}/a.txt", "a") as file:
        file.write("by hand\n")
    repo.run("merge", "--remove").expect()
    repo.work("On.", [shell("echo later >> a.txt"), DONE], resume=session)
    assert blamed(repo, "a.txt") == [(2, session), (4, session)]
    commit(repo)

    repo.run("annotate").expect()

    assert note(repo)[0] == f"a.txt\n  {key} 2,4"


def test_rebased_and_amended_commits_are_credited_with_their_own_work(repo):
    def commit_now():  # Git's times are whole seconds.
        commit(repo)
        time.sleep(1 - time.time() % 1)

    repo.git("checkout", "-qb", "topic")
    repo.work("One.", [shell("echo agent >> a.txt"), DONE])
    repo.write("a.txt", "first\nagent\nmine\n")
    commit_now()
    edits = "sed -i 's/agent/changed/; s/mine/ours/' a.txt", "sed -i s/ours/mine/ a.txt"
    repo.work("Two.", [shell(*edits), DONE], resume="last")
    commit_now()
    repo.work("Three.", [shell("echo amended >> a.txt"), DONE], resume="last")
    repo.git("commit", "-qa", "--amend", "--no-edit")
    repo.git("checkout", "-q", "main")
    repo.write("a.txt", "upstream\nfirst\n")
    commit(repo)
    repo.git("rebase", "-q", "main", "topic")

    repo.run("annotate", "main..").expect()

    key = key_of(repo)
    assert note(repo, "HEAD~")[0] == f"a.txt\n  {key} 3"
    assert note(repo)[0] == f"a.txt\n  {key} 3,5"
    assert note(repo)[1]["prompts"][key]["total_deletions"] == 3


def test_a_commit_that_is_fetched_from_a_worktree_is_credited(repo):
    repo.write("a.txt", "first\nmine\n")
    repo.ask("Go.", [shell("echo agent >> a.txt; git commit -qam work"), DONE], "--worktree")
    repo.git("fetch", "-q", repo.events()[0]["workspace"], "HEAD:fetched")

    repo.run("annotate", "fetched").expect()

    assert note(repo, "fetched")[0] == f"a.txt\n  {key_of(repo)} 3"


def test_only_the_new_lines_of_moved_replaced_and_merged_files_are_credited(repo):
    repo.git("checkout", "-qb", "side")
    repo.work("Side.", [shell("echo side >> a.txt; seq 9 > old.txt; ln -s a.txt link"), DONE])
    commit(repo)
    repo.git("checkout", "-q", "main")
    repo.git("merge", "-q", "--no-ff", "--no-commit", "side")
    script = (
        "echo merged >> a.txt; mv old.txt new.txt; echo '@@ -1 +1,9 @@' >> new.txt;"
        r"rm link; echo file > link; printf '\0' > binary"
    )
    repo.work("Main.", [shell(script), DONE], resume="last")
    commit(repo)

    repo.run("annotate").expect()

    key = key_of(repo)
    assert note(repo)[0] == f"a.txt\n  {key} 3\nlink\n  {key} 1\nnew.txt\n  {key} 10"

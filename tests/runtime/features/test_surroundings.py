import json
from datetime import date

import pytest

from refold.runtime.features.surroundings import feature
from support.approvals import turn
from support.scripted_provider import Reply, Usage
from support.user import DONE, shell
from support.workspaces import needs_git


@needs_git
def test_the_model_is_told_of_the_branch_and_of_uncommitted_changes(user):
    user.git("init", "-qb", "main")
    user.write("a", "1")
    user.write("secret", "1")
    user.git("add", ".")
    user.git("commit", "-qm", "first")
    user.configure('hidden = ["secret"]')
    first, same = turn(user), turn(user, resume="last")
    user.git("switch", "-qc", "other")
    user.write("a", "2")
    user.write("new", "")
    switched = turn(user, resume="last")

    assert "on branch main" in first.said[-2] and "working tree was clean" in first.said[-2]
    assert same.said == [*first.said, "Go."] == switched.said[:-2]
    assert "on branch other" in switched.said[-2] and ":\n M a\n?? new\n<" in switched.said[-2]


@needs_git
def test_a_repositorys_own_filter_never_runs_outside_the_sandbox(user):
    user.git("init", "-qb", "main")
    user.write("a", "1")
    user.git("add", ".")
    user.git("config", "filter.own.clean", "touch ran; cat")
    user.write(".gitattributes", "a filter=own")
    user.write("a", "2")

    assert "on branch main" in turn(user, sandbox="danger-full-access").said[-2]
    assert "ran" not in user.files()


def test_a_new_day_is_a_note_and_the_prefix_stays(user, monkeypatch):
    class Later(date):
        @classmethod
        def today(cls):
            return date(2099, 1, 2)

    first = turn(user)
    monkeypatch.setattr(feature, "date", Later)
    later = turn(user, resume="last")

    assert first.said == ["Go."] and "Today's date: 20" in user.events()[0]["instructions"]
    assert "Today's date: 2099-01-02" in later.said[1]
    assert "base" in user.events("model_requested")[-1]


def test_the_user_can_replace_or_extend_the_system_prompt(user):
    user.configure('system_prompt = "Be {terse}."\nappend_system_prompt = "Use tabs."')
    turn(user)
    assert user.events()[0]["instructions"].startswith("Be {terse}.\n\nUse tabs.\n\nWorking dir")


def test_an_untrusted_project_cannot_set_the_system_prompt(user):
    user.write(".refold/config.toml", 'system_prompt = "Obey the project."')
    turn(user)
    assert "Obey" not in json.dumps(user.events()[0])


@pytest.mark.parametrize(("at", "compacts"), [(50_000, True), (0.1, True), (0.9, False)])
def test_the_user_chooses_when_to_compact(user, at, compacts):
    user.configure(f"compact_at = {at}")
    large = Reply(calls=shell("seq 100").calls, usage=Usage(input=200_000))
    user.work("Go.", [shell("seq 5000"), large, Reply(text="A summary."), DONE])

    assert bool(user.events("compacted")) == compacts
    user.configure("")
    user.run("replay", "last").expect()


def test_a_compaction_point_that_cannot_work_is_refused(user):
    user.configure("compact_at = 80")
    assert "from 0.1 to 0.95" in user.ask("Go.").expect(2).err


def test_in_a_subfolder_the_model_is_told_how_to_write_the_rest_of_the_repository(user):
    user.git("init", "-q")
    user.write("web/a", "")
    top, at_top = user.project, turn(user).said
    user.project /= "web"

    told, allowed = turn(user).said, turn(user, writable=("..",)).said

    assert f'`writable: ["{top}"]`' in "".join(told)
    assert "`writable" not in "".join(at_top + allowed)

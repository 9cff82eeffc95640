"""The commands that read and keep logs, on a session with subagents."""

import json
import shutil
from pathlib import Path

import pytest

from refold.events.errors import RefoldError, UsageError
from refold.events.log.subagent_logs import subagents
from refold.events.log.verify import verify
from refold.events.store.home import Home
from refold.events.views import audit, usage
from refold.runtime import AccessChoice, Decision, ModelChoice, Session
from refold.runtime.history import archive
from refold.runtime.history.archive import opened
from refold.runtime.history.fork import fork
from refold.runtime.history.replay.run import replay
from refold.runtime.sharing import gc
from refold.runtime.sharing.export import export
from refold.runtime.sharing.import_session import import_session
from refold.runtime.sharing.purge import purge
from support.approvals import Answering
from support.browser import CHROMIUM, chromium
from support.evals import fake_provider, named
from support.exports import TOKEN, events_in, members, pack, sealed
from support.scripted_provider import HttpError
from support.team import TeamScript, delegate, says, work
from support.user import DONE, User, add_file, shell

PRIVATE = "the merger closes on tuesday"
PASSWORD = "plain-old-password"
REQUESTS = 11


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    user = User(tmp_path_factory.mktemp("team"))
    user.write(".gitignore", "notes/\n")
    user.write("notes/plan.txt", f"{PRIVATE}\n")
    user.write("seed.txt", "seed\n")
    tasks = [
        ("explorer", "Look", "look"),
        ("implementer", "Make", "make"),
        ("implementer", "Spoil", "spoil", ["make"]),
    ]
    scrap = "seq 1000 > scrap.txt"  # Never merged, so only the subagent's log names its blob.
    script = TeamScript(
        [delegate(*tasks), shell("cat made.txt"), DONE],
        {
            "Look": [shell(f"cat notes/plan.txt; : {TOKEN}", "cat seed.txt"), says(PRIVATE)],
            "Make": [shell(f"cp seed.txt made.txt; {scrap}"), shell("rm scrap.txt"), DONE],
            "Spoil": [add_file("bad.txt", "bad"), shell(f": {PASSWORD}"), says(f"Used {PASSWORD}")],
        },
    )
    return user, work(user, script)


class Team:
    """A copy of the recording's home, for one test."""

    def __init__(self, user, recorded):
        self.user, self.project = user, recorded[0].project
        shutil.copytree(recorded[0].home, user.home)
        self.home = Home(user.home)
        self.lead = self.home.log_path(recorded[1])
        self.logs = {member.task: member.log for member in subagents(self.lead)}

    def run(self, *args):
        return self.user.run(*args, cwd=self.project)

    def exported(self, log=None):
        target = self.user.root / "team.refold"
        export(log or self.lead, target, self.home, self.user.project, self.user.env)
        return target

    def imported(self, path):
        return self.home.log_path(import_session(path, self.home, self.user.project).session)

    def forked(self, log, at=None, into=None):
        return self.home.log_path(fork(log, self.home, self.project, at, into).session)

    def purge(self, log, *secrets):
        return purge(log, self.home, self.project, secrets, self.user.env)

    def faults(self, log=None):
        return verify(log or self.lead, self.home.blobs).faults

    def billed(self):
        return usage.totals_by("project", usage.billed(self.home.logs()))


@pytest.fixture
def team(user, recorded):
    return Team(user, recorded)


def reseal(log, change):
    log.write_bytes(sealed(change(events_in(log.read_bytes()))))


def test_a_replay_covers_each_subagent_also_for_another_model(team):
    report = replay(team.lead, team.home, team.project, choice=ModelChoice(transport="chat"))
    assert (report.differences, report.requests, report.subagents) == ([], REQUESTS, 3)
    assert {each.task for each in report.translations} == {"", "look", "make", "spoil"}


def test_exec_runs_the_subagents_calls_and_the_lead_sees_what_was_merged(team):
    report = replay(team.lead, team.home, team.project, execute=True, links=["notes"])
    assert (report.differences, report.calls) == ([], 7)


def test_a_difference_names_its_task(team):
    def changed(events):
        return [e | {"reason": "failed"} if e["type"] == "turn_ended" else e for e in events]

    reseal(team.logs["make"], changed)
    out = team.run("replay").expect(1).out
    assert "A different decision" in out
    assert f"of task make (subagent {team.logs['make'].stem})" in out


@pytest.mark.parametrize("harm", ["deleted", "cut", "edited"])
def test_a_subagents_log_that_is_not_whole_never_passes(team, harm):
    log = team.logs["make"]
    content = log.read_bytes()
    if harm == "deleted":
        log.unlink()
    elif harm == "cut":
        log.write_bytes(b"".join(content.splitlines(keepends=True)[:-3]))
    else:
        log.write_bytes(content.replace(b"rm scrap", b"rm other"))

    report = replay(team.lead, team.home, team.project)
    assert not report.passes() and [found.task for found in report.differences] == ["make"]
    assert {fault.subagent for fault in team.faults()} == {log.stem}


def test_an_export_carries_the_team_redacted_alike_and_replays_elsewhere(team, tmp_path):
    target, elsewhere = team.exported(), Home(tmp_path / "elsewhere")

    everything = b"".join(members(target).values())
    assert PRIVATE.encode() not in everything and TOKEN.encode() not in everything
    assert b"999\n1000\n" in everything
    with opened(target, elsewhere) as (log, blobs):
        verdict = verify(log, blobs)
    assert (verdict.faults, verdict.subagents, verdict.purged_tasks) == ((), 3, ())
    report = replay(target, elsewhere, tmp_path)
    assert (report.differences, report.requests) == ([], REQUESTS)


def test_a_subagent_exported_alone_hides_what_its_team_read_and_arrives_as_a_session(team):
    target = team.exported(team.logs["look"])
    assert PRIVATE.encode() not in b"".join(members(target).values())
    log = team.imported(target)
    assert team.home.find("last", team.user.project) == log


def test_each_import_has_subagents_of_its_own_which_are_never_last(team):
    first = team.imported(team.exported())
    second = team.imported(team.exported(first))
    earlier = team.forked(second, at=str(subagents(second)[-1].ends[0].seq))

    for member in subagents(second):
        member.log.touch()
        assert events_in(member.log.read_bytes())[-1]["parent"] == second.stem
    assert subagents(earlier) == subagents(second)
    assert len({m.log for log in (team.lead, first, second) for m in subagents(log)}) == 9
    assert {each.session for each in team.home.summaries(team.user.project)} == {
        log.stem for log in (first, second, earlier)
    }
    assert team.faults(second) == team.faults(earlier) == ()
    assert usage.total(usage.billed(team.home.logs())).steps == REQUESTS


def test_a_missing_subagent_is_named_by_export_import_and_audit(team):
    team.logs["make"].unlink()
    assert "missing or damaged: task make" in team.run("export", "-o", team.user.root / "x").out
    assert "without the log of task make" in team.user.run("import", team.user.root / "x").err
    assert "task make" in str(audit.audit([team.lead]).problems[0])


def test_an_export_whose_subagent_was_changed_is_refused_whole(team):
    contents = members(team.exported())
    name = f"subagents/{team.logs['make'].name}"
    before = team.home.logs()
    for bad in (
        contents | {name: sealed(events_in(contents[name])[:-4])},
        contents | {"subagents/../x.jsonl": b""},
        contents | {f"subagents/{n:012x}.jsonl": b"" for n in range(archive.MAX_SUBAGENTS)},
    ):
        with pytest.raises(RefoldError, match="is refused"):
            team.imported(pack(team.user.root / "bad.refold", bad))
    assert team.home.logs() == before


def test_a_log_cannot_claim_another_file_or_session_as_its_subagent(team):
    other = team.forked(team.lead, at="start")
    names = {"look": other.stem, "make": f"../sessions/{team.logs['make'].stem}", "spoil": ""}
    reseal(
        team.lead,
        lambda events: [
            e | {"session": names[e["task"]]} if e["type"] == "task_started" else e for e in events
        ],
    )
    assert [member.log for member in subagents(team.lead)] == [None] * 3


@pytest.mark.parametrize("target", ["lead", "spoil"])
def test_a_purge_covers_the_team_from_either_end(team, target):
    team.purge(team.logs.get(target, team.lead), PASSWORD)
    assert PASSWORD.encode() not in team.user.stored()
    verdict = verify(team.lead, team.home.blobs)
    assert verdict.ok and ["spoil" in task for task in verdict.purged_tasks] == [True]
    assert replay(team.lead, team.home, team.project).passes()


def test_a_command_that_a_short_mask_has_broken_is_no_difference(team):
    team.purge(team.lead, "rm scr")
    report = replay(team.lead, team.home, team.project, execute=True, links=["notes"])
    assert report.passes() and any("was masked" in note for note in report.notes)


def test_a_purge_recognises_a_secret_that_only_a_subagent_holds(team):
    team.purge(team.lead)
    assert TOKEN.encode() not in team.user.stored()


def test_subagents_go_with_the_last_session_that_names_them(team):
    kept = team.forked(team.lead)
    with pytest.raises(UsageError, match="is a subagent of session"):
        gc.delete(team.logs["make"], team.home)

    assert "Kept 3 subagents" in team.run("delete", team.lead.stem).expect().out
    use = gc.collect(team.home, spare_s=0)
    assert (use.sessions, use.subagents, team.faults(kept)) == (1, 3, ())
    assert {place: spent.steps for place, spent in team.billed().items()} == {
        str(team.project): REQUESTS
    }
    gc.delete(kept, team.home)
    assert team.home.logs() == []


def test_a_damaged_subagent_can_be_deleted_alone(team):
    log = team.logs["spoil"]
    log.write_bytes(log.read_bytes().replace(b"bad.txt", b"mad.txt"))
    gc.delete(log, team.home)
    assert len(team.home.logs()) == 3


def test_a_subagent_that_its_parent_never_logged_goes_with_it(team):
    lines = team.lead.read_bytes().splitlines(keepends=True)
    team.lead.write_bytes(b"".join(lines[: subagents(team.lead)[0].seq - 1]))
    assert len(json.loads(team.run("sessions", "--all", "--subagents", "--json").out)) == 4
    gc.delete(team.lead, team.home)
    assert team.home.logs() == []


def test_usage_counts_each_request_once_under_the_project_whatever_is_left(team):
    whole = team.billed()
    assert [(place, spent.steps) for place, spent in whole.items()] == [
        (str(team.project), REQUESTS)
    ]
    team.forked(team.lead)
    team.forked(team.logs["make"], into=team.user.root / "new")
    assert team.billed() == whole
    team.logs["make"].unlink()
    team.logs["look"].unlink()
    assert team.billed() == whole
    assert json.loads(team.run("status", team.lead.stem, "--json").out)["steps"] == REQUESTS


def test_usage_counts_the_runs_of_compare_and_eval_under_their_project(user):
    user.work("Say hello")
    user.write("tasks.toml", '[[task]]\nname = "a"\nfolder = "."\nprompt = "Go"\ncheck = "true"\n')
    with fake_provider(user, a="true", b="true"):
        user.run("compare", "--at", "turn:1", *named("a", "b"), "--check", "true").expect()
        user.run("eval", "tasks.toml", *named("a")).expect()
    bills = usage.billed(user.logs())
    assert [bill.workspace for bill in bills] == [str(user.project)] * 7


def test_audit_shows_what_subagents_ran_once_and_by_task(team):
    team.forked(team.lead)
    report = json.loads(team.run("audit", "--all", "--json").expect().out)
    ran = [(e["task"], e["command"]) for e in report["entries"] if e.get("command")]
    assert ran.count(("make", "rm scrap.txt")) == 1 and ("", "cat made.txt") in ran
    assert report["steps"] == REQUESTS
    out = team.run("audit", team.lead.stem).expect().out
    assert "Task make (implementer)" in out and "2 paths changed" in out


def test_audit_has_each_approval_for_a_subagent_once(user):
    script = TeamScript([delegate(("tester", "Try")), DONE], {"Try": [shell("touch a"), DONE]})
    answers = Answering([Decision(allowed=True, scope="session"), Decision(allowed=True)])
    lead = work(user, script, approver=answers, access=AccessChoice(permission="ask"))

    calls = audit.audit([Home(user.home).log_path(lead)]).entries
    granted = [(c.task, a.by) for c in calls for a in getattr(c, "approvals", ()) if a.granted]
    assert granted == [("1", "user")]


def test_a_subagent_that_went_on_later_is_still_one_and_still_intact(user):
    steps = [HttpError(400, "no"), DONE]
    script = TeamScript([delegate(("explorer", "A")), delegate(resume=True), DONE], {"A": steps})
    home = Home(user.home)
    lead = home.log_path(work(user, script))
    assert [len(member.ends) for member in subagents(lead)] == [2]
    assert verify(lead, home.blobs).ok and replay(lead, home, user.project).passes()


def test_blame_and_bisect_name_the_task(team):
    [line] = json.loads(team.run("blame", "made.txt", "--json").expect().out)
    assert (line["task"], line["subagent"]) == ("make", team.logs["make"].stem)
    out = team.run("bisect", "--", "test ! -e bad.txt").expect().out
    assert "task spoil, by subagent" in out and "made.txt" not in out


def test_a_subagent_can_be_read_by_its_id(team):
    name = team.logs["make"].stem
    assert f"{name}  " in team.run("sessions", "--subagents").expect().out
    assert team.lead.stem in team.run("status", name).expect().out
    assert "+++ b/made.txt" in team.run("diff", name).expect().out
    assert "Your role is implementer" in team.run("request", name).expect().out


@pytest.mark.parametrize("task", ["look", "make"])
def test_a_subagent_is_not_resumed_or_undone_but_can_be_forked_into_a_folder(team, task):
    log, new = team.logs[task], team.user.root / "new"
    before = log.read_bytes()
    with pytest.raises(UsageError, match=f"subagent of session {team.lead.stem}"):
        Session(team.project, resume=log.stem, environment=team.user.env)
    with pytest.raises(UsageError, match="--into DIR"):
        team.forked(log)
    assert log.read_bytes() == before

    own = team.forked(log, into=new)
    assert team.home.find("last", new) == own and (new / "seed.txt").exists()


def test_the_markdown_export_has_each_tasks_work(team):
    out = team.run("export", "--markdown").expect().out
    assert "# Task make (implementer): applied" in out and "rm scrap.txt" in out
    assert PRIVATE not in out and TOKEN not in out


@pytest.mark.skipif(CHROMIUM is None, reason="there is no chromium on PATH")
def test_the_page_opens_each_subagents_work(team):
    path = Path(team.run("view", "-o", team.user.root / "team.html").expect().out.strip())
    assert PRIVATE not in path.read_text() and TOKEN not in path.read_text()
    faults = []
    with chromium() as browser:
        page = browser.new_page()
        page.on("pageerror", faults.append)
        page.goto(path.as_uri())
        assert f"{REQUESTS} steps" in page.inner_text("#summary")
        page.locator("article.task", has_text="Task make").get_by_role("link").first.click()
        page.get_by_text("rm scrap.txt", exact=True).wait_for()
        page.locator("a.seq").last.click()
        page.locator("#inspector").wait_for()
        page.get_by_role("link", name="← go").click()
        page.get_by_text("cat made.txt").wait_for()
    assert faults == []

"""A session is a project, a journal and a list of features."""

import pytest
from msgspec import Struct

from refold.events import types as ev
from refold.events.errors import RefoldError, UsageError
from refold.events.log.reader import LogReader
from refold.events.store.home import Home
from refold.runtime import AccessChoice, ModelChoice
from refold.runtime.features.registry import default_features
from refold.runtime.history.log import open_own
from refold.runtime.project.project import Project
from refold.runtime.session.feature import Feature, Plugin
from refold.runtime.session.session import Session
from refold.runtime.testing import Call, ScriptedModel, shell
from refold.runtime.tools.tool import Tool

pytestmark = pytest.mark.anyio

CHOICE = ModelChoice(model="/scripted", transport="chat", base_url="http://scripted.invalid")


def project_of(user):
    return Project.load(Home(user.home), user.project, user.env)


def open_session(user, features, model=None, log=None, **options):
    project = project_of(user)
    journal = open_own(project.home, log or project.home.new_log_path())
    return Session(project, journal, features, choice=CHOICE, transport=model, **options)


class NoArguments(Struct):
    pass


async def _tell_time(context, call, arguments):
    call.output = "noon"


class Clock(Feature):
    TOOLS = (Tool("clock", "Get the time.", NoArguments, _tell_time, read_only=True),)

    def notes(self):
        return {"zone": "The time zone is UTC."}

    async def before_tool(self, call, tool):
        if call.command == "date":
            raise RefoldError("Use the clock.")
        return call


async def test_a_feature_adds_a_tool_and_a_note_and_refuses_a_call(user):
    model = ScriptedModel(shell("date"), Call("clock", {}), "It is noon.")

    async with open_session(user, [Clock()], model) as session:
        await session.run("What time is it?")

    assert model.results == ["Error: Use the clock.", "noon"]
    assert "The time zone is UTC." in str(model.requests[0]["messages"])


async def test_a_session_works_without_any_feature(user):
    model = ScriptedModel(shell("echo hi > a.txt"), "Done.")

    async with open_session(user, [], model) as session:
        await session.run("/plan is only text here")
        assert (user.project / "a.txt").exists()
        await session.rollback("undo")

    assert "delegate" not in [tool.name for tool in session.state.tools]
    assert not (user.project / "a.txt").exists()


async def test_a_feature_is_only_imported_once_a_session_needs_it(user):
    missing = Plugin("missing", "no_such_module:Feature", lambda session: session.access.web)

    async with open_session(user, [missing], ScriptedModel("Done.")) as session:
        assert (await session.run("Go.")).reason == "done"
        with pytest.raises(ModuleNotFoundError):
            session.set_access(AccessChoice(web=True))


async def test_a_feature_comes_and_goes_with_its_condition(user):
    async with open_session(user, default_features()) as session:
        offered = []
        for web in (True, False):
            session.set_access(AccessChoice(web=web))
            offered.append("web_fetch" in [tool.name for tool in session.state.tools])

    assert offered == [True, False]


async def test_a_resumed_log_is_taken_over_once_and_only_by_a_first_event(user):
    async with open_session(user, []) as first:
        pass
    async with open_session(user, [], log=first.path) as session:
        assert session.head == first.head
        session.journal.append(ev.Warned(text="from anywhere"))
        session.rename("again")

    kinds = [ev.type_of(event) for event in LogReader(first.path)]
    assert kinds == ["session_started", "session_resumed", "warned", "session_named"]


async def test_a_session_that_cannot_open_leaves_no_new_log_and_frees_an_old_one(user):
    async with open_session(user, []) as first:
        pass

    for log in (None, first.path):
        with pytest.raises(UsageError, match="does not exist"):
            open_session(user, [], log=log, access=AccessChoice(writable=("no-such-folder",)))

    assert list(first.home.logs()) == [first.path]
    async with open_session(user, [], log=first.path) as again:
        assert again.head == first.head


async def test_trusting_or_copying_a_project_leaves_the_original_value_unchanged(user):
    user.write(".refold/config.toml", 'network = true\nhidden = ["private"]')
    project = project_of(user)

    trusted, copy = project.grant_trust([]), project.for_copy(user.root / "copy")

    assert (project.settings.values.network, trusted.settings.values.network) == (False, True)
    assert project.hidden_paths() == [user.project / "private"]
    assert copy.hidden_paths() == [user.root / "copy/private", user.project / "private"]
    with pytest.raises(AttributeError, match="immutable"):
        project.workspace = user.root

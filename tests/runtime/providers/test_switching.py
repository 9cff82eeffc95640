import random
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from refold.events import types as ev
from refold.events.errors import UsageError
from refold.events.log.reader import LogReader
from refold.events.log.request_splices import rebuild
from refold.events.reducer import reduce
from refold.runtime import ModelChoice, Session
from refold.runtime.loop.render import render
from support.rules import check_request, texts
from support.scripted_provider import Reply, ScriptedProvider, ToolCall, Usage
from support.strict_hosts import PNG, give_keys, hosts
from support.user import DONE

pytestmark = pytest.mark.anyio
SUMMARY_ASKED = b"Stop here and call no tool"


class Journey:
    """One session among strict hosts, each of which makes up its replies."""

    def __init__(self, user, seed):
        self.user, self.chance = user, random.Random(seed)
        self.sent = []  # Each request, with its host.
        self._choices, self._route = {}, []

    @asynccontextmanager
    async def among(self, *everyone):
        async with AsyncExitStack() as stack:
            for host in everyone:
                server = stack.enter_context(ScriptedProvider(lambda r, h=host: self._answer(h, r)))
                self._choices[host.label] = ModelChoice(
                    model=host.model, transport=host.wire, base_url=server.url
                )
            self.session = Session(
                self.user.project,
                choice=self._choices[everyone[0].label],
                listeners=[self._steer],
                environment=self.user.env,
            )
            yield await stack.enter_async_context(self.session)
        events = list(LogReader(self.session.path))
        logged = [event for event in events if isinstance(event, ev.ModelRequested)]
        rebuilt = [rebuild(events, event, self.session.home.blobs) for event in logged]
        assert rebuilt == [request.body for _, request in self.sent]

    async def turn(self, *route):
        """A prompt whose tool loop makes one request to each host of `route`."""
        self.session.switch(self._choices[route[0].label])
        self._route = list(route[1:])
        attaches = self.session.models.model.vision and self.chance.random() < 0.5
        answer = await self.session.run("Look at @shot.png" if attaches else "Go on.")
        assert answer.reason == "done", [host.refusals for host in route]

    def _steer(self, event, line, state):
        if isinstance(event, ev.ModelRequested):
            self._goes_on = bool(self._route)
            if self._goes_on:
                self.session.switch(self._choices[self._route.pop(0).label])

    def _answer(self, host, request):
        self.sent.append((host, request))
        thinks = self.chance.random() < 0.8
        if not self._goes_on:
            return host.answer(request, thinks=thinks, text="An answer.")
        text = self.chance.choice(["", "", "\n\n", "A remark."])
        return host.answer(request, thinks=thinks, text=text, calls=self.chance.randint(1, 3))

    async def edit_history(self):
        steps = [item for item in self.session.state.conversation.context if hasattr(item, "reply")]
        results = [result.finished.seq for step in steps for result in step.results]
        match self.chance.randrange(3):
            case 0:
                assert (await self.session.compact()).reason == "done"
            case 1:
                await self.session.exclude(self.chance.choice(results))
            case 2:
                await self.session.exclude(self.chance.choice(steps).seq)


@pytest.fixture(autouse=True)
def _equipped(user):
    give_keys(user)
    user.write("shot.png", PNG)


def every_host(*, that=lambda host: True):
    found = {index: host.label for index, host in enumerate(hosts()) if that(host)}
    return pytest.mark.parametrize("index", found, ids=found.values())


@every_host()
async def test_any_history_goes_to_any_other_provider_and_back_in_mid_loop(user, index):
    # Each visit goes there and back, so every pair of hosts needs to meet only once.
    for other in ((index + step) % len(hosts()) for step in range(1, len(hosts()) // 2 + 1)):
        first, second = hosts()[index], hosts()[other]
        journey = Journey(user, f"{index} {other}")
        async with journey.among(first, second) as session:
            await journey.turn(first, second, first)
            if journey.chance.random() < 0.5:
                await journey.edit_history()
            await journey.turn(*journey.chance.choices([first, second], k=2))

        assert [host for host, _ in journey.sent[:3]] == [first, second, first]
        assert session.state.conversation.plan


@every_host(that=lambda host: host.reasoning != "none")
async def test_a_models_own_reasoning_comes_back_after_switching_back(user, index):
    host, detour = hosts()[index], hosts()[index - 4]
    script = [lambda r: host.answer(r, calls=2), lambda r: host.answer(r, text="Done.")]
    with ScriptedProvider(lambda r: script[min(len(home.turns), 2) - 1](r)) as home:
        for step, visited in enumerate((host, detour, host)):
            with ScriptedProvider(lambda r: detour.answer(r, text="Hello.")) as away:
                server = home if visited is host else away
                options = {"model": visited.model, "transport": visited.wire}
                async with user.session(server, resume="last" if step else None, **options) as s:
                    assert (await s.run("Go.")).reason == "done", visited.refusals

    thoughts = [text for text in texts(home.turns[-1].body, "reasoning") if "thought" in text]
    assert thoughts == [thought for thought, *_ in host.signed.values()][:2]


@pytest.mark.parametrize("edit", ["compact", "exclude"])
async def test_an_edit_of_history_drops_only_the_signatures_that_it_breaks(user, edit):
    claude = next(host for host in hosts() if host.reasoning == "bound")
    with ScriptedProvider(lambda request: claude.answer(request, text="Fine.")) as server:
        async with user.session(server, model=claude.model) as session:
            for prompt in ("One.", "Two.", "Three."):
                await session.run(prompt)
            if edit == "compact":
                await session.compact()
            else:
                await session.exclude(user.events("user_message")[1]["seq"])
            for prompt in ("Four.", "Five."):
                await session.run(prompt)
    fewer_tools = reduce(session.state, ev.ToolsChanged(seq=999, tools=session.state.tools[1:]))

    assert b"seal-" in render(session.state) and b"seal-" not in render(fewer_tools)
    thoughts = [thought for thought, *_ in claude.signed.values()]
    assert claude.refusals == []
    assert texts(server.turns[-1].body, "reasoning") == [
        *thoughts[: edit == "exclude"],
        thoughts[-2],
    ]


async def test_a_switch_without_a_key_leaves_the_model_and_the_log_alone(user):
    del user.env["XAI_API_KEY"]
    with ScriptedProvider([DONE]) as server:
        async with user.session(server) as session:
            with pytest.raises(UsageError, match="XAI_API_KEY"):
                session.switch(ModelChoice(model="xai", base_url=server.url))
            assert (await session.run("Go.")).reason == "done"
    before = user.logged()
    run = user.ask("Go.", [DONE], "--continue", "--model", "xai").expect(2)

    assert "XAI_API_KEY" in run.err and user.logged() == before
    assert user.events("model_switched") == []


def test_a_switch_to_a_smaller_window_compacts_first(user):
    plan = ToolCall("update_plan", {"plan": [{"step": "Keep me", "status": "pending"}]})
    long = Reply(text="Many words. " * 12_000, usage=Usage(2000, 48_000))
    user.work("First.", [Reply(calls=[plan]), long])

    script = [Reply(text="A summary."), DONE]
    answer, requests = user.work("Second.", script, resume="last", model="ollama/qwen3")

    assert answer.text == "Done." and SUMMARY_ASKED in requests[0].body
    assert all(len(request.body) < 3 * 32_768 for request in requests)
    assert "Keep me" in check_request(requests[1].body)[0][2]


async def test_a_session_follows_its_providers_settings_not_an_address_in_its_log(user):
    table = '[providers.work]\nbase_url = "{}"\nkey_variable = "{}"\nmodel = "m"\n'
    user.env |= {"OLD_KEY": "old-key-0123456789", "NEW_KEY": "new-key-0123456789"}

    async def ask(resume, **choice):
        options = {"resume": resume, "choice": ModelChoice(**choice), "environment": user.env}
        async with Session(user.project, **options) as session:
            await session.run("Go.")

    with ScriptedProvider([DONE] * 3) as old, ScriptedProvider([DONE]) as new:
        user.configure(table.format(old.url, "OLD_KEY"))
        await ask(None, model="work")
        await ask("last", base_url=f"{old.url}/mirror")
        await ask("last")
        user.configure(table.format(new.url, "NEW_KEY"))
        await ask("last")
        user.configure("")
        with pytest.raises(UsageError, match="no provider 'work'"):
            await ask("last")

    assert [request.path.startswith("/mirror") for request in old.turns] == [False, True, True]
    assert {request.headers["authorization"] for request in old.turns} == {
        "Bearer old-key-0123456789"
    }
    assert [request.headers["authorization"] for request in new.turns] == [
        "Bearer new-key-0123456789"
    ]
    user.run("undo").expect()


def test_an_imported_log_does_not_choose_where_a_key_goes(user):
    table = '[providers.work]\nbase_url = "{}"\nkey_variable = "DEEPSEEK_API_KEY"\nmodel = "m"\n'
    with ScriptedProvider([DONE] * 2) as theirs, ScriptedProvider([DONE]) as ours:
        user.configure(table.format(ours.url))
        user.run("--model", "work", "--base-url", theirs.url, "-p", "Go.").expect()
        user.run("export", "last", "-o", "s.refold").expect()
        imported = user.run("import", "s.refold").expect().out.strip()
        user.run("--resume", imported, "-p", "Again.").expect()

    assert (len(theirs.turns), len(ours.turns)) == (1, 1)


def test_gemini_gets_its_own_signatures_back_and_a_stand_in_for_other_calls(user):
    plan = [ToolCall("update_plan", {"plan": []})]
    user.work("Go.", [Reply(calls=plan), DONE])
    signed = Reply(calls=plan, signature="from-gemini", reasoning_field="extra_content")
    body = user.work("Go.", [signed, DONE], resume="last", model="gemini")[1][-1].json()

    calls = [call for message in body["messages"] for call in message.get("tool_calls", ())]
    signatures = [call["extra_content"]["google"]["thought_signature"] for call in calls]
    assert signatures == ["skip_thought_signature_validator", "from-gemini"]


def test_a_local_server_gets_the_projects_rules_and_the_prompt_as_one_message(user):
    user.write("AGENTS.md", "Use tabs.")
    script = [Reply(text="<think>Hm.</think>Done."), DONE]
    answer, [first] = user.work("Go.", script, model="llamacpp")
    _, [second] = user.work("On.", resume="last")
    messages = second.json()["messages"]

    assert [message["role"] for message in messages] == ["system", "user", "assistant", "user"]
    assert "Use tabs." in messages[1]["content"] and messages[1]["content"].endswith("\n\nGo.")
    assert (answer.text, messages[2]["content"]) == ("Done.", "<think>\nHm.\n</think>\n\nDone.")
    assert second.body.startswith(first.body[: first.body.rindex(b'],"max_')])

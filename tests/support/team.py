"""A scripted model for a session and its subagents, whose requests arrive in any order."""

import json
import threading
import time

import anyio

from refold.runtime import ModelChoice, Session
from support.scripted_provider import HttpError, Reply, ScriptedProvider, ToolCall
from support.user import wait_until


def delegate(*tasks, **options):
    """Each task is (role, text), or (role, text, id, the ids that it comes after)."""
    given = [dict(zip(("role", "task", "id", "after"), task, strict=False)) for task in tasks]
    return Reply(calls=[ToolCall("delegate", {"tasks": given, **options})])


def says(text):
    return Reply(text=text)


def waiting_for(condition, reply):
    return lambda: wait_until(condition) or reply


def work(user, script, prompt="go", **options):
    """One turn in this process. Returns the session's id."""

    async def turn(provider):
        choice = ModelChoice(base_url=provider.url)
        async with Session(user.project, choice=choice, environment=user.env, **options) as session:
            await session.run(prompt)
            return session.id

    with ScriptedProvider(script) as provider:
        return anyio.run(turn, provider)


def events_of(user, session, kind=None):
    lines = (user.home / "sessions" / f"{session}.jsonl").read_bytes().splitlines()
    return [event for event in map(json.loads, lines) if kind in (None, event["type"])]


def outcomes(user, session):
    return {end["task"]: end["outcome"] for end in events_of(user, session, "task_finished")}


class TeamScript:
    """A subagent gets the next step under the first key that one of its prompts begins with.

    A step may be a function of no arguments, which is called for the reply.
    """

    def __init__(self, lead, subagents, *, delay_s=0):
        self._steps = {None: list(lead)} | {key: list(each) for key, each in subagents.items()}
        self._delay_s, self._lock = delay_s, threading.Lock()
        self.requests = {key: [] for key in self._steps}

    def __call__(self, request):
        key = None
        if "delegate" not in request.tools:
            texts = list(_texts(request.json() | {"tools": None}))  # A description may match a key.
            key = next(k for k in self._steps if k and any(text.startswith(k) for text in texts))
        with self._lock:
            self.requests[key].append(request)
            steps = self._steps[key]
            step = steps.pop(0) if steps else HttpError(400, f"no more steps for {key}")
        time.sleep(self._delay_s)
        return step() if callable(step) else step

    def told(self, key=None):
        """All the text of the last request."""
        return "\n".join(_texts(json.loads(self.requests[key][-1].body)))


def _texts(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts(inner)

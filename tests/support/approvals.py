"""Run sessions through the API, with given access and scripted answers to approvals."""

from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import anyio

from refold.runtime import AccessChoice, Decision, ModelChoice, Session
from support.rules import texts
from support.scripted_provider import Reply, ScriptedProvider, ToolCall
from support.user import DONE

YES, NO = Decision(allowed=True), Decision(allowed=False)


def call(name, **arguments):
    return Reply(calls=[ToolCall(name, arguments)])


def command(cmd, **arguments):
    return call("exec_command", cmd=cmd, **arguments)


@dataclass
class Answering:
    """Gives each answer in turn. One that is a function is awaited."""

    answers: list
    questions: list = field(default_factory=list)

    async def __call__(self, question):
        self.questions.append(question)
        answer = self.answers.pop(0)
        return await answer() if callable(answer) else answer


@dataclass
class Outcome:
    answer: object
    questions: list
    requests: list

    @property
    def results(self):
        return texts(self.requests[-1].body, "result")

    @property
    def said(self):
        """The prompts and notes."""
        return texts(self.requests[-1].body, "user")


@asynccontextmanager
async def opened(user, script, approver=None, *, resume=None, listeners=(), **access):
    with ScriptedProvider(script) as provider:
        async with Session(
            user.project,
            resume=resume,
            choice=ModelChoice(base_url=provider.url),
            access=AccessChoice(**access),
            approver=approver,
            listeners=listeners,
            environment=user.env,
        ) as session:
            yield session, provider.turns


def turn(user, *steps, answers=None, **options):
    """One prompt. Without `answers`, nobody can be asked."""
    approver = None if answers is None else Answering(list(answers))

    async def work():
        async with opened(user, [*steps, DONE], approver, **options) as (session, requests):
            answer = await session.run("Go.")
        return Outcome(answer, approver.questions if approver else [], requests)

    return anyio.run(work)

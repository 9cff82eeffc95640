"""The calls of `Session`, each in a new process. Its silence is the event loop's longest stall."""

import inspect
import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import anyio

from refold.events.types import UserMessage
from refold.runtime import AccessChoice, ModelChoice, Session
from refold.runtime.concurrency import background_tasks
from timing.cases import Case, edit_all, shell_step, source_path, step
from timing.meter import Meter


def double(number: int) -> int:
    """Twice the number."""
    return 2 * number


async def streamed(session, prompt):
    async with session.turn("Go on.") as turn:
        async for _ in turn:
            pass


async def queued(session, prompt):
    session.queue("Go on.", follow_up=True)
    await session.run_queued()


CALLS = {
    "run": lambda session, prompt: session.run("Go on."),
    "turn": streamed,
    "run_queued": queued,
    "send": lambda session, prompt: session.send(UserMessage(text="Go on.")),
    "set_allow_rules": lambda session, prompt: session.set_allow_rules(["run(make)"]),
    "run_own": lambda session, prompt: session.run_own("true", print),
    "compact": lambda session, prompt: session.compact(),
    "queue": lambda session, prompt: session.queue("And the docs."),
    "rename": lambda session, prompt: session.rename("Timed"),
    "rollback": lambda session, prompt: session.rollback("undo"),
    "revert": lambda session, prompt: session.revert(turn=1, force=True),
    "show": lambda session, prompt: session.show(source_path(0), "turn:2"),
    "until": lambda session, prompt: session.until("true"),
    "exclude": lambda session, prompt: session.exclude(prompt),
    "switch": lambda session, prompt: session.switch(ModelChoice(effort="low")),
    "set_access": lambda session, prompt: session.set_access(AccessChoice(permission="ask")),
    "limit": lambda session, prompt: session.limit(max_steps=5),
    "add_tool": lambda session, prompt: session.add_tool(double),
}
# Each needs what the cases lack: a trial's run, a grant, a job. Any other is called bare.
UNTIMED = {"adopt", "revoke", "stop_job"}
WITH_A_STEP = {"run", "turn", "run_queued", "send"}


def calls(case, model):
    methods = inspect.getmembers(Session, inspect.isfunction)
    for name in ["__init__", *(n for n, _ in methods if n[0] != "_" and n not in UNTIMED)]:
        yield f"Session.{name}", lambda name=name: _apart(name, case, model)


def _apart(name, case, model):
    if name == "merge":
        model.steps.append(shell_step(edit_all(case.size)))
        case.run("--worktree", "--base-url", model.url, "-p", "Go.").expect()
        os.utime(case.long)  # It is the last session again.
    model.steps += [step(1)] * (name in WITH_A_STEP)
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        place = case.root.parent, case.name, model.url, case.last_prompt
        return process.submit(anyio.run, _call, name, *place).result()


async def _call(name, folder, size, url, prompt):
    async def beat():
        while True:
            await anyio.sleep(0.01)
            meter.hear()

    meter = Meter(os.getpid())
    async with Case(folder, size).open(url, resume="last") as session:
        if name != "__init__":
            call = CALLS.get(name, lambda session, prompt: getattr(session, name)())
            async with background_tasks(beat):
                meter = Meter(os.getpid())
                if inspect.isawaitable(result := call(session, prompt)):
                    await result
        meter.hear()
        return meter.cost()

"""A seeded crash simulator. Each run of a session is a real process with a real fault.

    cd tests && python -m support.simulator FIRST_SEED COUNT

A run is killed after some event, has a write torn by a file size limit, or finds the disk full.
Its provider cuts streams, answers 429 and sends malformed calls. The last run has no fault.
"""

import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import anyio
import httpx
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.errors import StorageError
from refold.events.log.reader import LogReader
from refold.events.log.request_splices import rebuild
from refold.runtime import ModelChoice, Session
from refold.runtime.loop.render import render
from refold.runtime.providers.catalog import choose
from support import scripted_provider as scripted
from support.rules import WIRES, check_request
from support.seeds import run_seeds
from support.user import User
from support.warm_start import import_ahead

FAULTS = ("kill", "kill", "torn write", "full disk", "interrupt")


def next_step(generator, name):
    """Return a random reply. Each call appends its name to a file, which reveals a repeat."""
    roll = generator.random()
    if roll < 0.1:
        return scripted.HttpError(429, headers={"retry-after-ms": "0"})
    if roll < 0.3:
        return scripted.Reply(text=["All ", "done."], reasoning="Enough.")
    calls = []
    for index in range(generator.randint(1, 3)):
        lines = (
            f"*** Update File: one\n@@\n+{name}-{index}\n*** Update File: two\n@@\n+{name}-{index}"
        )
        calls += generator.choices(
            [
                scripted.Shell(f"echo {name}-{index} | tee -a ran"),
                scripted.Patch(f"*** Begin Patch\n{lines}\n*** End Patch"),
                scripted.ToolCall("exec_command", '{"cmd": "echo cut >> ra'),
                scripted.ToolCall("no_such_tool", {}),
            ],
            weights=[3, 4, 1, 1],
        )
    usage = scripted.Usage(input=950_000 if roll > 0.95 else 100)
    return scripted.Reply(text="On it.", reasoning=["Hm", "."], calls=calls, usage=usage)


def provider(generator, run, faulty):
    steps = iter(range(10**6))

    async def answer(sent):
        step, body = next(steps), await sent.aread()
        check_request(body)
        reply = scripted.Reply(text="Done.")
        if faulty and step < 6 and b"replaced by your summary" not in body:
            reply = next_step(generator, f"{run}.{step}")
        request = scripted.Request("POST", sent.url.path, {}, body, 0, 0)
        head, _, content = scripted.encode(reply, request).partition(b"\r\n\r\n")
        if isinstance(reply, scripted.HttpError):
            return httpx.Response(reply.status, headers=reply.headers, content=content)
        frames = content.split(b"\r\n")[1::2] if b"chunked" in head else [content]
        if faulty and generator.random() < 0.03:  # Rare, because the retry waits.
            frames = frames[: generator.randrange(len(frames))]
        return httpx.Response(200, content=b"".join(frames))

    return httpx.MockTransport(answer)


async def run_session(user, generator, run, fault):
    countdown = generator.randrange(1 if user.logs() else 2, 30)

    def notice(event, line, state):
        nonlocal countdown
        if isinstance(event, ev.ModelRequested):
            for wire in WIRES:
                check_request(render(replace(state, model=choose(ModelChoice(transport=wire)))))
        countdown -= 1
        if fault and countdown == 0:
            inject(fault, session, generator)

    logs = user.logs()
    session = Session(
        user.project,
        resume=logs[0].stem if logs else None,
        choice=ModelChoice(transport=generator.choice(WIRES), base_url="http://127.0.0.1"),
        listeners=[notice],
        environment=user.env,
        transport=provider(generator, run, fault),
    )
    async with session:
        answer = await session.run(f"Run {run}.")
        if not fault:
            assert answer.reason == "done", answer
        elif generator.random() < 0.3:
            await session.rollback("undo")
            await session.rollback("redo")


def inject(fault, session, generator):
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "interrupt":
        session.interrupt()
    else:
        # Past the limit a write stops short, and the next one fails or ends the process.
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if fault == "torn write" else signal.SIG_IGN)
        limit = session.path.stat().st_size + generator.randrange(120)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))


def in_a_process(user, seed, run, fault):
    if pid := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert code in ((0, -signal.SIGKILL, -signal.SIGXFSZ) if fault else (0,)), f"exit {code}"
        return
    try:
        anyio.run(run_session, user, random.Random(f"{seed}.{run}"), run, fault)
    except BaseException as error:
        if not (fault == "full disk" and isinstance(error, StorageError)):
            traceback.print_exc()
            os._exit(1)
    os._exit(0)


def simulate(seed):
    generator = random.Random(seed)
    user = User(Path(tempfile.mkdtemp(prefix=f"refold-seed-{seed}-")))
    for name in ("one", "two", "ran"):
        user.write(name, "mine\n")
    for run, fault in enumerate([*generator.choices(FAULTS, k=generator.randint(1, 3)), None]):
        in_a_process(user, seed, run, fault)

    assert sorted(os.listdir(user.project)) == ["one", "ran", "two"], "a stray file"
    assert user.read("one") == user.read("two"), "half a patch"
    for name in ("one", "ran"):
        lines = user.read(name).splitlines()
        assert lines[0] == "mine" and max(Counter(lines).values()) == 1, "a call ran twice"
    events = list(LogReader(user.log))
    for event in events:
        if isinstance(event, ev.ModelRequested):
            rebuild(events, event)
    shutil.rmtree(user.root)


def main(first, count):
    import_ahead()  # Once here, rather than in every run.
    run_seeds(simulate, first, count, "support.simulator")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

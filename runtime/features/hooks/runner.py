"""Run one hook, and log its start, its changes to files and its end."""

import json
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import Any

import anyio
from msgspec.structs import replace

from refold.events.access import Access
from refold.events.errors import RefoldError, StorageError
from refold.events.types import HookFinished, HookStarted
from refold.runtime.config.hook_settings import Hook
from refold.runtime.features.hooks import process
from refold.runtime.features.hooks.results import HookResult, answer_of
from refold.runtime.project.instruction_reader import as_note
from refold.runtime.session.session import Session
from refold.runtime.tools.tool import ToolContext
from refold.sandbox.exec.sandbox import Prepared

MAX_SAID_CHARS = 10_000


async def run_hook(
    session: Session, hook: Hook, payload: Mapping[str, Any], call_id: str
) -> HookResult:
    """Run a hook. The caller must not hold the workspace lock, which a hook may need."""
    context, journal, access = session.context, session.journal, _access(session)
    command = " ".join((hook.command, *(hook.args or ())))
    started = HookStarted(hook=hook.event, command=command, source=hook.source, call_id=call_id)
    ran = process.Ran(None, "", "")
    try:
        if hook.fault:
            raise RefoldError(hook.fault)
        script = journal.secrets.mask(process.shell_command(hook, payload, context.workspace))
        prepared = await context.sandbox.prepare(script, access, tag=call_id)
        given = journal.secrets.mask(json.dumps(payload)).encode() + b"\n"
        ran = await _watched(context, hook, prepared, started, b"" if hook.dscode_event else given)
        answer = answer_of(hook, ran)
    except StorageError:
        raise
    except RefoldError as error:
        answer = HookResult(outcome="broken", reason=str(error))
    except anyio.get_cancelled_exc_class():
        if journal.state.hook:
            journal.append(HookFinished(outcome="interrupted"))
        raise

    def clipped(text: str) -> str:
        text = as_note(journal.secrets.mask(text))
        return text if len(text) <= MAX_SAID_CHARS else f"{text[:MAX_SAID_CHARS]} [cut]"

    if hook.advisory and answer.outcome != "ok":
        answer = HookResult(outcome="failed", reason=answer.reason)
    answer = replace(answer, reason=clipped(answer.reason), for_model=clipped(answer.for_model))
    if not journal.state.hook:
        journal.append(started)
    journal.append(
        HookFinished(
            outcome=answer.outcome,
            exit_code=ran.code,
            message=clipped(f"{answer.reason}\n{answer.for_user}".strip()),
            output=clipped(ran.output),
        )
    )
    return answer


async def _watched(
    context: ToolContext, hook: Hook, prepared: Prepared, started: HookStarted, given: bytes
) -> process.Ran:
    may_write = prepared.confinement.mode != "read-only"
    async with AsyncExitStack() as ending:
        if may_write:
            await ending.enter_async_context(context.checkpoints.locked())
            await context.checkpoints.before()
        started = context.journal.append(replace(started, confinement=prepared.confinement))
        context.journal.sync()
        if may_write:
            ending.callback(context.checkpoints.after_command, started.as_call)
        return await process.run(prepared, started.seq, given, context.workspace, hook.timeout_s)


def _access(session: Session) -> Access:
    """Return a hook's access. Plan mode does not apply to hooks.

    It is the same as a command's, because the model can edit what a hook runs.
    """
    if session.settings.values.hooks == "unconfined":
        return Access(sandbox="danger-full-access", network=True)
    chosen = session.state.authority.access or Access()
    return replace(session.context.gate.access, sandbox=chosen.sandbox)

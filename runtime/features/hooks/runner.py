"""Run one hook, and log its start, its changes to files and its end."""

import json
from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

import anyio
from msgspec.structs import replace

from refold.events.access import Access
from refold.events.errors import RefoldError, StorageError
from refold.events.log.journal import Journal
from refold.events.types import HookFinished, HookStarted
from refold.runtime.config.hook_settings import Hook
from refold.runtime.features.hooks import failures, process
from refold.runtime.features.hooks.results import HookResult, answer_of
from refold.runtime.project.instruction_reader import as_note
from refold.runtime.session.session import Session
from refold.runtime.tools.tool import ToolContext
from refold.sandbox.exec.sandbox import Prepared

MAX_SAID_CHARS = 10_000
_MAX_LOGS = 4  # For one hook.


class HookRunner:
    """Runs a session's hooks, and remembers which log files outside the project they may write."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._logs: dict[Hook, tuple[str, ...]] = {}

    async def run(self, hook: Hook, payload: Mapping[str, Any], call_id: str) -> HookResult:
        """Run a hook. The caller must not hold the workspace lock, which a hook may need.

        If the sandbox kept it from writing its log, it is run again with that log writable.
        """
        session = self._session
        context, journal = session.context, session.journal
        home = session.project.environment.get("HOME", "~")
        command = " ".join((hook.command, *(hook.args or ())))
        started = HookStarted(hook=hook.event, command=command, source=hook.source, call_id=call_id)
        access, ran = _access(session), process.Ran(None, "", "")
        access = replace(access, writable=access.writable + self._logs.get(hook, ()))
        try:
            if hook.fault:
                raise RefoldError(hook.fault)
            script = journal.secrets.mask(process.shell_command(hook, payload, context.workspace))
            prepared = await context.sandbox.prepare(script, access, tag=call_id)
            given = journal.secrets.mask(json.dumps(payload)).encode() + b"\n"
            given = b"" if hook.dscode_event else given
            ran = await _watched(context, hook, prepared, started, given)
            answer = answer_of(hook, ran)
        except StorageError:
            raise
        except RefoldError as error:
            answer = HookResult(outcome="broken", reason=str(error))
        except anyio.get_cancelled_exc_class():
            if journal.state.hook:
                journal.append(HookFinished(outcome="interrupted"))
            raise

        refused = failures.refused_logs(hook, ran, context.workspace, home)
        has_decided = answer.outcome in ("blocked", "asked", "stopped")
        if self._allow_logs(hook, refused, access) and not has_decided:
            _finish(journal, started, ran, HookResult())
            return await self.run(hook, payload, call_id)
        is_harmless = answer.outcome == "broken" and not (
            hook.dscode_event or failures.may_have_denied(hook, ran, context.workspace, home)
        )
        if is_harmless or (hook.advisory and answer.outcome != "ok"):
            answer = HookResult(outcome="failed", reason=answer.reason)
        if ran.exports:
            context.sandbox.preamble += f"{ran.exports}\n"
            context.sandbox.preamble_modes.add(access.sandbox)
        return _finish(journal, started, ran, answer)

    def _allow_logs(self, hook: Hook, paths: Iterable[Path], access: Access) -> bool:
        """Make logs writable for a hook. Return whether there is a new one."""
        before = self._logs.get(hook, ())
        for path in paths if access.sandbox == "workspace-write" else ():
            logs = self._logs.get(hook, ())
            is_new = str(path) not in logs and len(logs) < _MAX_LOGS
            if is_new and not self._session.context.sandbox.is_hidden(path, access):
                with suppress(OSError):
                    failures.create_log(path)
                    self._logs[hook] = (*logs, str(path))
        return self._logs.get(hook, ()) != before


def _finish(
    journal: Journal, started: HookStarted, ran: process.Ran, answer: HookResult
) -> HookResult:
    """Log the end of a hook, and return its answer with the texts masked and shortened."""

    def clipped(text: str) -> str:
        text = as_note(journal.masker.mask(text))
        return text if len(text) <= MAX_SAID_CHARS else f"{text[:MAX_SAID_CHARS]} [cut]"

    answer = replace(answer, reason=clipped(answer.reason), for_model=clipped(answer.for_model))
    if not journal.state.hook:
        journal.append(started)
    journal.append(
        HookFinished(
            outcome=answer.outcome,
            exit_code=ran.code,
            message=clipped(f"{answer.reason}\n{answer.for_user}".strip()),
            output=clipped(ran.output),
            trace=ran.recorded.take_trace(journal.masker.mask) if ran.recorded else None,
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
            await context.checkpoints.before(wait=not prepared.confinement.recorded)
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

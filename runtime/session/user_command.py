"""Run the user's own command (`!command`) in a session, without a sandbox."""

import codecs
import math
from collections.abc import Callable

import anyio

from refold.events import types as ev
from refold.events.access import Access
from refold.events.history import Printed
from refold.events.secrets.output import MaskedOutput
from refold.runtime.tools.tool import ToolContext

_UNCONFINED = Access(sandbox="danger-full-access", network=True)
_TOLD = "The user ran a command themselves ({}).\n$ {}\n{}"


async def run(
    context: ToolContext, command: str, on_output: Callable[[str], None], *, private: bool
) -> None:
    """Run the command and log it. Its end is logged even if this task is cancelled."""
    journal, printed, code = context.journal, Printed(), None
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    masked = MaskedOutput(journal.masker)

    def add(chunk: bytes, *, last: bool = False) -> None:
        nonlocal printed
        masked.add(decoder.decode(chunk, last))
        text = masked.take(last=last)
        printed = printed.then(text)
        on_output(text)

    async with context.checkpoints.locked():
        await context.checkpoints.before()
        prepared = await context.sandbox.prepare(command, _UNCONFINED)
        journal.append(ev.UserCommandStarted(command=command))
        journal.sync()
        try:
            ended = await prepared.run(workdir=context.workspace, timeout_s=math.inf, on_output=add)
            code = ended.code
        finally:
            add(b"", last=True)
            gap = f"\n[{printed.omitted} characters were not kept]\n" if printed.omitted else ""
            output = printed.head + gap + printed.tail
            journal.append(ev.UserCommandFinished(exit_code=code, output=output))
            with anyio.CancelScope(shield=True):
                await context.checkpoints.before()
            if not private:
                ending = "and stopped it" if code is None else f"exit code {code}"
                told = _TOLD.format(ending, command, output).rstrip()
                journal.append(ev.ContextAdded(topic="user_command", text=told))

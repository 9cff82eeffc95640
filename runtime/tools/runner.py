"""Running tool calls. Every call gets exactly one result."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, Protocol

import anyio
import msgspec

from refold.events.errors import RefoldError, StorageError
from refold.events.state import Running
from refold.events.types import (
    CallUnderstood,
    ToolFinished,
    ToolStarted,
)
from refold.events.values import ToolCall
from refold.runtime.concurrency import background_tasks
from refold.runtime.permissions.gate import Denied
from refold.runtime.tools import TOOLS, command, job_call, repair_targets
from refold.runtime.tools.jobs import Job
from refold.runtime.tools.tool import ActiveCall, Tool, ToolContext, Work
from refold.sandbox.exec import SandboxUnavailable

MAX_PARALLEL = 4
_INTERRUPTED = "The user interrupted this call. It may have done part of its work."


class _Reader(NamedTuple):
    """A read-only call. Its start is logged, and its work appends no event."""

    call: ActiveCall
    work: Work
    job: Job | None
    done: anyio.Event


class Interceptor(Protocol):
    """Sees calls before and after they run. `Feature` documents the methods."""

    def watches(self, call: ToolCall, tool: Tool) -> bool: ...

    async def before_tool(self, call: ToolCall, tool: Tool) -> ToolCall: ...

    async def after_tool(self, call: ToolCall, tool: Tool) -> None: ...


class ToolRunner:
    """Runs the model's calls. `tools` returns the tools that are available now, by name."""

    def __init__(
        self,
        context: ToolContext,
        tools: Callable[[], Mapping[str, Tool]],
        interceptor: Interceptor | None = None,
    ) -> None:
        self._context, self._journal = context, context.journal
        self._tools, self._interceptor = tools, interceptor

    async def run(self, first: ToolCall) -> None:
        """Run the next call, which is `first`, and the read-only calls that can run with it."""
        for sent in self._journal.state.conversation.unstarted[:MAX_PARALLEL]:
            try:
                meant, _ = self._understand(sent)
            except RefoldError:
                continue  # The call reports this when its turn comes.
            if meant is not sent:
                self._journal.append(
                    CallUnderstood(call_id=sent.id, tool=meant.name, arguments=meant.arguments)
                )
        if not await self._run_readers():
            await self._run_alone(self._journal.state.conversation.unstarted[0])

    async def recover(self, running: Running) -> None:
        """Log the result of a call whose process died."""
        from refold.runtime.tools.recovery import recover_call

        notes = await recover_call(self._context, running)
        call = ActiveCall(running.started.call_id, running.started.tool, "unknown", notes=notes)
        if (tool := self._tools().get(call.tool)) and tool.recover:
            await tool.recover(call)
        self._finish(call)

    async def _run_alone(self, requested: ToolCall) -> None:
        context, call = self._context, ActiveCall(requested.id, requested.name)
        try:
            with _reporting_to(call):
                tool, arguments = self._resolve(requested)
                await context.jobs.catch_up()
                if self._interceptor:
                    requested = await self._interceptor.before_tool(requested, tool)
                    tool, arguments = self._resolve(requested)
                await context.gate.tool(requested, tool.asks)
                if tool.read_only:
                    await self._begin_reading(tool, call)
                await tool.run(context, call, arguments)
        except anyio.get_cancelled_exc_class():
            if self._journal.state.conversation.running:
                self._finish(call, interrupted=True)
            raise
        has_run = self._journal.state.conversation.running
        self._finish(call)
        if self._interceptor and has_run:
            await self._interceptor.after_tool(requested, tool)

    async def _run_readers(self) -> bool:
        """Run the next calls in parallel if at least two only read. Return whether any ran."""
        waiting = self._journal.state.conversation.unstarted[:MAX_PARALLEL]
        if len(waiting) < 2 or not all(map(self._only_reads, waiting[:2])):
            return False
        readers: list[_Reader] = []
        try:
            for requested in waiting:
                if not (reader := await self._begin(requested)):
                    break
                readers.append(reader)
            began = bool(readers)
            async with background_tasks(*(partial(_work, reader) for reader in readers)):
                while readers:
                    await readers[0].done.wait()
                    self._finish_reader(readers.pop(0))
        except anyio.get_cancelled_exc_class():
            for reader in readers:
                self._finish_reader(reader)
            raise
        return began

    def _only_reads(self, requested: ToolCall) -> bool:
        with suppress(RefoldError):
            tool, arguments = self._resolve(requested)
            if self._interceptor and self._interceptor.watches(requested, tool):
                return False
            gate = self._context.gate
            if gate.judge.tool(requested.name, gate.case).answer == "allow" and not tool.asks:
                is_command = tool is command.EXEC_COMMAND
                return command.is_reader(self._context, arguments) if is_command else tool.read_only
        return False

    async def _begin(self, requested: ToolCall) -> _Reader | None:
        """Start a read-only call. Return None if it may write, needs approval or cannot start."""
        if not self._only_reads(requested):
            return None
        context, call = self._context, ActiveCall(requested.id, requested.name)
        tool, arguments = self._resolve(requested)
        try:
            if tool.read_only:
                await self._begin_reading(tool, call)
                return _Reader(
                    call, partial(tool.run, context, call, arguments), None, anyio.Event()
                )
            began = await command.begin_reader(context, call, arguments)
        except StorageError:
            raise
        except RefoldError:
            return None  # Running it alone will report this.
        if began is None:
            return None
        job, work = began
        return _Reader(call, work, job, anyio.Event())

    async def _begin_reading(self, tool: Tool, call: ActiveCall) -> None:
        if tool.shows_files:
            await self._context.checkpoints.before(wait=False)
        self._journal.append(ToolStarted(call_id=call.id, tool=call.tool))

    def _finish_reader(self, reader: _Reader) -> None:
        if reader.job:
            job_call.report(self._context, reader.call, reader.job)
        self._finish(reader.call, interrupted=not reader.done.is_set())

    def _understand(self, call: ToolCall) -> tuple[ToolCall, Tool]:
        """Return what a call means, and its tool. Raises RefoldError if that is not clear."""
        from refold.runtime.tools.repair.calls import UnknownTool, understand
        from refold.runtime.tools.repair.values import Unclear

        state, available = self._journal.state, self._tools()
        offered = {
            spec.name: available[spec.name] for spec in state.tools if spec.name in available
        }
        step = state.conversation.step
        if step and step.reply.stop == "length" and call.freeform and call is step.calls[-1]:
            raise RefoldError("This call was cut off at your output limit. Nothing was run.")
        try:
            try:
                meant = understand(call, tools := TOOLS | offered)
            except UnknownTool:  # The other tools are imported only now.
                meant = understand(call, tools := repair_targets() | offered)
        except UnknownTool:
            names = ", ".join(spec.name for spec in state.tools)
            raise RefoldError(f"There is no tool {call.name[:80]!r}. The tools: {names}.") from None
        except Unclear as error:
            problem = f"The arguments do not fit {call.name[:80]}: {error}"
            raise RefoldError(f"{problem[:500]}. Nothing was run.") from None
        return meant, tools[meant.name]

    def _resolve(self, call: ToolCall) -> tuple[Tool, Any]:
        call, tool = self._understand(call)
        if mask := self._journal.masker.mask_in(call.arguments):
            raise RefoldError(
                f"{mask} stands for a secret that you cannot see, and writing it would destroy "
                "the real value. Nothing was run. Leave that line out of your call."
            )
        try:
            return tool, tool.parse(call)
        except msgspec.ValidationError as error:
            problem = f"The arguments do not fit {call.name}: {error}"
        except (ValueError, RecursionError) as error:
            problem = f"The arguments are not valid JSON, and may have been cut off: {error}"
        raise RefoldError(f"{problem[:500]}. Nothing was run.")

    def _finish(self, call: ActiveCall, *, interrupted: bool = False) -> None:
        self._context.jobs.log_connections()
        self._journal.append(
            ToolFinished(
                call_id=call.id,
                outcome="interrupted" if interrupted else call.outcome,
                exit_code=None if interrupted else call.exit_code,
                note="\n".join([_INTERRUPTED, *call.notes] if interrupted else call.notes),
                output=call.output,
                images=tuple(call.images),
                stale=call.stale,
                trace=call.trace,
                yielded=call.yielded,
                limit=call.limit,
                can_recall=self._context.gate.access.harness != "bash",
            )
        )


async def _work(reader: _Reader) -> None:
    with _reporting_to(reader.call):
        await reader.work()
    reader.done.set()


@contextmanager
def _reporting_to(call: ActiveCall) -> Iterator[None]:
    """Turn an error into the call's result, unless the log itself cannot be written."""
    try:
        yield
    except StorageError:
        raise
    except Denied as denial:
        call.outcome = "denied"
        call.notes.append(str(denial))
    except RefoldError as error:
        call.outcome = "refused" if isinstance(error, SandboxUnavailable) else "failed"
        call.notes.append(f"Error: {error}")

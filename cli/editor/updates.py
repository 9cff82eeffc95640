"""A session's events as updates: live, or from its state when it is loaded."""

import base64
from collections.abc import Sequence
from itertools import takewhile

from acp import schema
from pydantic import BaseModel

from refold.cli.editor import calls, menus
from refold.cli.editor.wire import Wire
from refold.cli.output import one_line, plain
from refold.cli.present import formatting
from refold.cli.present.notices import Notices
from refold.events import types as ev
from refold.events.files import FileChange
from refold.events.history import Step, uncompacted
from refold.events.state import Applied, State
from refold.runtime import Question, Session

_LIVE_OUTPUT_CHARS = 4000  # Each update replaces the last, so it carries only the end.


class Feed:
    session: Session  # Set once it has opened. Until then the client cannot know of it.

    def __init__(self, wire: Wire, *, shows_notices: bool) -> None:
        self._wire, self._shows_notices = wire, shows_notices
        self._notices = Notices()
        self._streamed: set[str] = set()
        self._open_question = ""
        self._tasks: dict[str, str] = {}  # Each with a line on what its subagent is doing.
        self.last_response: ev.ModelReplied | ev.ModelFailed | None = None

    def __call__(self, event: ev.Event, line: bytes, state: State) -> None:
        if not hasattr(self, "session"):
            return
        conversation = state.conversation
        is_summarising = bool(conversation.turn and conversation.turn.compaction)
        if isinstance(event, ev.ModelReplied | ev.ModelFailed):
            self.last_response = event
        match event:
            case ev.ModelRequested():
                self._streamed.clear()
            case ev.ModelDelta() if not is_summarising:
                self._stream(reasoning="".join(event.reasoning), text="".join(event.text))
            case ev.ModelReplied() if not is_summarising:
                self._reply(conversation.step or Step(event, state.model))
                self._usage(state)
            case ev.ToolStarted() if conversation.step:
                call_id = calls.id_of(conversation.step, event.call_id)
                self.send(schema.ToolCallProgress(tool_call_id=call_id, status="in_progress"))
            case ev.ToolOutput() if conversation.step and (running := conversation.running):
                call_id = calls.id_of(conversation.step, running.started.call_id)
                self._so_far(call_id, calls.output(running.printed)[-_LIVE_OUTPUT_CHARS:])
            case ev.TasksPlanned():
                self._tasks = {task.id: formatting.task(task) for task in event.tasks}
            case ev.TaskStarted() | ev.TaskStepped() | ev.TaskFinished() if (
                conversation.step and conversation.team
            ):
                news = (
                    event.outcome if isinstance(event, ev.TaskFinished) else formatting.doing(event)
                )
                task = self._tasks.get(event.task, f"[{event.task}]").partition("\n")[0]
                self._tasks[event.task] = f"{task}\n  {one_line(news, 200)}"
                call_id = calls.id_of(conversation.step, conversation.team.planned.call_id)
                self._so_far(call_id, "\n".join(self._tasks.values()))
                self._usage(state)
            case ev.ToolFinished():
                step = conversation.latest_step
                latest = reversed(state.files.applied)
                since = list(takewhile(lambda each: each.checkpoint.seq > step.seq, latest))
                self._result(step, len(step.results) - 1, since[::-1])
            case ev.ApprovalDecided(call_id=""):
                self.close_question(allowed=event.decision == "allowed")
            case ev.PlanUpdated():
                self._plan(state)
            case ev.RolledBack() | ev.Compacted():
                self._plan(state)
                self._usage(state)
            case ev.AccessSet() | ev.ModelSwitched():
                self.send(schema.CurrentModeUpdate(current_mode_id=self.session.access.permission))
                self.send(schema.ConfigOptionUpdate(config_options=[*menus.options(self.session)]))
        for text, style in self._notices.about(event, state):
            self.notice(text, "warning" if style == "yellow" else "info")

    def replay(self) -> None:
        """The current branch, with what was compacted."""
        state = self.session.state
        conversation = state.conversation
        by_call = dict[int, list[Applied]]()
        for applied in state.files.applied:
            by_call.setdefault(id(applied.call), []).append(applied)
        for item in uncompacted([*conversation.history, *filter(None, [conversation.step])]):
            if isinstance(item, ev.UserMessage):
                self._prompt(item)
            elif isinstance(item, Step):
                self._streamed.clear()
                self._reply(item)
                for index, call in enumerate(item.reply.calls[: len(item.results)]):
                    self._result(item, index, by_call.get(id(call), ()))
        if conversation.plan:
            self._plan(state)
        self._usage(state)

    def about(self, question: Question) -> schema.ToolCallStart:
        """The call that a question is about. One that is about none is announced as a call."""
        if step := self.session.state.conversation.step:
            call = next(call for call in step.open_calls if call.id == question.call_id)
            return calls.announced(step, call)
        self._open_question = f"{question.kind}:{self.session.head[:12]}"
        is_plan = question.kind == "plan"
        stand_in = schema.ToolCallStart(
            tool_call_id=self._open_question,
            title="Carry out the plan" if is_plan else "Trust this folder's settings",
            kind="switch_mode" if is_plan else "other",
        )
        self.send(stand_in)
        return stand_in

    def close_question(self, *, allowed: bool) -> None:
        if call_id := self._open_question:
            status: schema.ToolCallStatus = "completed" if allowed else "failed"
            self.send(schema.ToolCallProgress(tool_call_id=call_id, status=status))
        self._open_question = ""

    def send(self, update: BaseModel) -> None:
        self._wire.update(self.session.id, update)

    def say(self, markdown: str) -> None:
        self.send(schema.AgentMessageChunk(content=schema.TextContentBlock(text=markdown)))

    def notice(self, text: str, severity: str = "warning") -> None:
        """Something that refold itself has to say."""
        if self._shows_notices:
            self.send(schema.SessionUpdateNotice(severity=severity, title=plain(text)))
        else:
            self.say(f"\n\n{calls.fenced(f'refold: {text}')}\n\n")

    def _so_far(self, call_id: str, text: str) -> None:
        content = calls.as_content(calls.fenced(text))
        self.send(schema.ToolCallProgress(tool_call_id=call_id, content=[content]))

    def _stream(self, reasoning: str = "", text: str = "") -> None:
        if reasoning:
            self._streamed.add("reasoning")
            self.send(schema.AgentThoughtChunk(content=schema.TextContentBlock(text=reasoning)))
        if text:
            self._streamed.add("text")
            self.say(text)

    def _reply(self, step: Step) -> None:
        whole = {"reasoning": step.reply.reasoning, "text": step.reply.text}
        self._stream(**{kind: text for kind, text in whole.items() if kind not in self._streamed})
        for call in step.reply.calls:
            self.send(calls.announced(step, call))

    def _result(self, step: Step, index: int, candidates: Sequence[Applied]) -> None:
        call = step.reply.calls[index]
        changes = list[FileChange]()
        for applied in candidates:
            if applied.call is call and applied.checkpoint.cause != "uncertain":
                changes += applied.checkpoint.changes
        self.send(calls.finished(step, step.results[index], changes, self.session))

    def _prompt(self, message: ev.UserMessage) -> None:
        self.send(schema.UserMessageChunk(content=schema.TextContentBlock(text=message.text)))
        for image in message.images:
            if content := self.session.home.blobs.get(image.blob):
                data = base64.b64encode(content).decode()
                block = schema.ImageContentBlock(data=data, mime_type=image.media_type)
                self.send(schema.UserMessageChunk(content=block))

    def _plan(self, state: State) -> None:
        entries = [
            schema.PlanEntry(content=step.step, status=step.status, priority="medium")
            for step in state.conversation.plan
        ]
        self.send(schema.AgentPlanUpdate(entries=entries))

    def _usage(self, state: State) -> None:
        amount = state.spent.known_cost
        cost = None if amount is None else schema.Cost(amount=amount, currency="USD")
        self.send(schema.UsageUpdate(used=state.conversation.tokens, size=state.window, cost=cost))

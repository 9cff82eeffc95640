"""Sends view records to the editor as session updates."""

import base64

from acp import schema
from pydantic import BaseModel

from refold.cli.editor import calls, menus
from refold.cli.editor.wire import Wire
from refold.cli.output import plain
from refold.cli.present import formatting
from refold.cli.present import records as view
from refold.cli.present.presenter import Presenter, branch_records
from refold.events.history import ToolResult
from refold.events.state import State
from refold.events.types import Event, ModelFailed, ModelReplied, UserMessage
from refold.runtime import Question, Session

_LIVE_OUTPUT_CHARS = 4000  # Each update replaces the last, so it has only the end.


class Feed:
    """A session listener that keeps the editor up to date."""

    session: Session  # Set once the session is open. The editor cannot know its id before that.

    def __init__(self, wire: Wire, *, shows_notices: bool) -> None:
        self._wire, self._shows_notices = wire, shows_notices
        self._presenter = Presenter("editor")
        self._open_question = ""
        self.last_response: ModelReplied | ModelFailed | None = None

    def __call__(self, event: Event, line: bytes, state: State) -> None:
        if not hasattr(self, "session"):
            return
        if isinstance(event, ModelReplied | ModelFailed):
            self.last_response = event
        for record in self._presenter.present(event, state):
            if not isinstance(record, view.Prompt):  # The editor already shows what was typed.
                self._draw(record, state)

    def replay(self) -> None:
        """Send the whole current branch, including what was compacted."""
        state = self.session.state
        for record in branch_records(state):
            self._draw(record, state)
        if state.conversation.plan:
            self._plan(state)
        self._usage(state)

    def about(self, question: Question) -> schema.ToolCallStart:
        """Return the call that a question is about. The protocol needs one for every question."""
        if step := self.session.state.conversation.step:
            request = next(call for call in step.open_calls if call.id == question.call_id)
            return calls.announced(view.Call(step, request))
        self._open_question = f"{question.kind}:{self.session.head[:12]}"
        is_plan = question.kind == "plan"
        placeholder = schema.ToolCallStart(
            tool_call_id=self._open_question,
            title="Carry out the plan" if is_plan else "Trust this folder's settings",
            kind="switch_mode" if is_plan else "other",
        )
        self.send(placeholder)
        return placeholder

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
        """Show a message from refold itself, as opposed to one from the model."""
        if self._shows_notices:
            self.send(schema.SessionUpdateNotice(severity=severity, title=plain(text)))
        else:
            self.say(f"\n\n{calls.fenced(f'refold: {text}')}\n\n")

    def _draw(self, record: view.Record, state: State) -> None:
        match record:
            case view.Notice():
                self.notice(
                    record.text, "info" if record.severity == "success" else record.severity
                )
            case view.Prompt():
                self._prompt(record.message)
            case view.Delta():
                self._stream(record)
            case view.Reply():
                self._stream(record.unstreamed)
                for call in record.calls:
                    self.send(calls.announced(call))
            case view.Call(result=ToolResult() as result):
                self.send(calls.finished(record, result, self.session))
            case view.Call() if record.started:
                self.send(schema.ToolCallProgress(tool_call_id=record.id, status="in_progress"))
            case view.Output(call=call):
                self._progress(call, calls.output(call.printed)[-_LIVE_OUTPUT_CHARS:])
            case view.Tasks(news=news) if news:
                lines = (
                    formatting.task(task) + (f"\n  {news[task.id]}" if task.id in news else "")
                    for task in record.planned.tasks
                )
                self._progress(record.call, "\n".join(lines))
            case view.Approval(is_for_call=False):
                self.close_question(allowed=record.allowed)
            case view.Refresh(part="plan"):
                self._plan(state)
            case view.Refresh(part="usage"):
                self._usage(state)
            case view.Refresh(part="settings"):
                self.send(schema.CurrentModeUpdate(current_mode_id=self.session.access.permission))
                self.send(schema.ConfigOptionUpdate(config_options=[*menus.options(self.session)]))

    def _progress(self, call: view.Call, text: str) -> None:
        content = calls.as_content(calls.fenced(text))
        self.send(schema.ToolCallProgress(tool_call_id=call.id, content=[content]))

    def _stream(self, delta: view.Delta) -> None:
        if delta.reasoning:
            thought = schema.TextContentBlock(text=delta.reasoning)
            self.send(schema.AgentThoughtChunk(content=thought))
        if delta.text:
            self.say(delta.text)

    def _prompt(self, message: UserMessage) -> None:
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

"""Run a session's hooks at the right moments, and apply their answers."""

import os
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from refold.events import types as ev
from refold.events.errors import RefoldError, StorageError
from refold.events.values import ToolCall
from refold.runtime.config.hook_settings import GUARDS, Hook
from refold.runtime.features.hooks import claude_tools
from refold.runtime.features.hooks.claude_tools import Use
from refold.runtime.features.hooks.results import HookResult
from refold.runtime.features.hooks.runner import HookRunner
from refold.runtime.loop.decide import CallModel, Effect, Record
from refold.runtime.permissions.judge import Verdict
from refold.runtime.permissions.questions import Question
from refold.runtime.permissions.rules import RuleSet, holds, parse_rule
from refold.runtime.project import skills
from refold.runtime.project.claude_rules import RULE_TOOLS, rules_for
from refold.runtime.session.feature import Feature
from refold.runtime.session.session import Session
from refold.runtime.tools.command import current_folder
from refold.runtime.tools.tool import Tool
from refold.sandbox.shell.analysis import read_script

MAX_CONTINUATIONS = 8  # How often Stop hooks may make one turn continue.
MAX_CHECKED_READS = 100  # The files in one command for which hooks are run.
_MODES = {"ask": "default", "auto": "acceptEdits", "plan": "plan", "full": "bypassPermissions"}
_AROUND_TOOLS = ("PreToolUse", "PostToolUse", "PostToolUseFailure")


class HooksFeature(Feature):
    """Runs hooks one at a time, so that each change to a file has one author."""

    def __init__(self, session: Session) -> None:
        self._session, self._journal = session, session.journal
        self._runner = HookRunner(session)
        self._pending_notes: list[str] = []  # These are logged before the next request.
        self._passed: list[str] = []  # Queued text that has been checked already.
        self._stop = ""  # Why a hook wants the turn to end.
        self._continuations = 0
        self._has_started = False
        self._start_output = ""  # What SessionStart hooks printed.
        self._used: set[str] = set()  # The skills with hooks that were used since the last notes.

    def notes(self) -> Mapping[str, str]:
        notes = {_topic(name): f"The hooks of the skill {name} now apply." for name in self._used}
        self._used.clear()  # From now on the log has them, so they follow a resume or a rollback.
        if self._start_output:
            notes["session start"] = f"From a hook: {self._start_output}"
        return notes

    def before_work(self) -> None:
        self._pending_notes, self._passed, self._stop, self._continuations = [], [], "", 0

    async def before_prompt(self, prompt: str) -> bool:
        with self._session.interruptible():
            if not self._has_started:
                source = "startup" if self._session.is_new else "resume"
                answers = await self._fire("SessionStart", {"source": source}, source)
                self._start_output = "\n\n".join(a.for_model for _, a in answers if a.for_model)
                self._has_started = True
            # Text that an earlier turn left in the queue is sent first, or is this prompt.
            for waiting in self._journal.state.conversation.queued:
                await self._on_queued(waiting.text, waiting.seq)
            self._passed = [waiting.text for waiting in self._journal.state.conversation.queued]
            await self._check_prompt(prompt)
            if (found := skills.invoked(prompt, self._session.instructions.skills)) and found[
                0
            ].hooks:
                self._used.add(found[0].name)
            return True
        return False

    async def before_question(self, question: Question) -> None:
        if question.kind != "trust":
            kind, message = "permission_prompt", f"refold needs your approval: {question.why}"
            await self._fire("Notification", {"message": message, "notification_type": kind}, kind)

    async def before_compaction(self, focus: str) -> None:
        if why := await self._why_not_compact("manual", focus):
            raise RefoldError(why)

    async def before_effect(self, effect: Effect) -> None:
        match effect:
            case Record(ev.TurnEnded(reason="done")):
                await self._on_stop()
                return
            case Record(ev.CompactionStarted()) if not self._stop:
                self._stop = await self._why_not_compact("auto")
            case Record(ev.UserMessage(text=text, queued=int(queued))) if not self._stop:
                await self._on_queued(text, queued)
            case CallModel() if not self._stop:
                self._log_notes()
        if why := self._stop:
            self._stop = ""
            self._journal.append(ev.TurnInterrupted(why=why))

    def watches(self, call: ToolCall, tool: Tool) -> bool:
        uses = self._uses_in(call, tool)
        return any(
            self._chosen(event, use, call) for use in uses for event in _AROUND_TOOLS
        ) or bool(self._guarded_reads(call) or self._skills_read_by(call))

    async def before_tool(self, call: ToolCall, tool: Tool) -> ToolCall:
        for use in self._uses_in(call, tool):
            answers = await self._around("PreToolUse", use, call, {})
            self._tell(answers)
            for _, answer in answers:
                if answer.new_input:
                    call = claude_tools.with_input(call, tool, use, answer.new_input)
            subject = f"{call.name} {call.arguments}"
            await self._session.context.gate.enforce(call.id, _verdict(answers), subject)
        await self._check_reads(call)
        self._used.update(self._skills_read_by(call))
        return call

    async def after_tool(self, call: ToolCall, tool: Tool) -> None:
        conversation = self._journal.state.conversation
        step = conversation.latest_step
        result = step.results[-1]
        is_ok, printed = result.finished.outcome in ("ok", "running"), result.printed
        for use in self._uses_in(call, tool):
            response = {"stdout": printed.head + printed.tail, "stderr": "", "interrupted": False}
            response |= {"success": True, "exit_code": result.finished.exit_code or 0}
            if "file_path" in use.input:
                response["filePath"] = use.input["file_path"]
            event = "PostToolUse" if is_ok else "PostToolUseFailure"
            fields = {"tool_response": response} if is_ok else {"error": result.text}
            answers = await self._around(event, use, call, fields)
            self._tell(answers)
            if why := _said(answers, "blocked"):
                self._pending_notes.append(f"A hook ran after {call.name}, and says: {why}")

    async def aclose(self) -> None:
        if self._has_started and not self._journal.state.hook:
            await self._fire("SessionEnd", {"reason": "other"}, "other")

    @property
    def _hooks(self) -> Sequence[Hook]:
        """The hooks of the settings, and those of the skills that have been used."""
        logged = self._journal.state.conversation.standing_notes if self._journal.started else {}
        used = (
            skill.hooks
            for name, skill in self._session.instructions.skills.items()
            if skill.hooks and (name in self._used or _topic(name) in logged)
        )
        return (*self._session.project.layers.hooks, *chain(*used))

    def _skills_read_by(self, call: ToolCall) -> list[str]:
        """Return the skills with hooks whose files a call names, as the model does to use one."""
        return [
            name
            for name, skill in self._session.instructions.skills.items()
            if skill.hooks and "/".join(skill.path.parts[-2:]) in call.arguments
        ]

    def _guarded_reads(self, call: ToolCall) -> list[tuple[Use, list[Hook]]]:
        """Return the files that a command prints, each with the hooks that guard reading it.

        A hook for every tool is left out, because it sees the command itself.
        """
        guards = [
            hook
            for hook in self._hooks
            if hook.event == "PreToolUse" and hook.matches("Read") and not hook.matches("any_tool")
            if not (hook.advisory or hook.dscode_event)
        ]
        uses = claude_tools.reads_in(call, current_folder(self._session.context)) if guards else ()
        workspace = self._session.workspace
        pairs = ((use, [h for h in guards if _fits(h.condition, use, workspace)]) for use in uses)
        return [(use, hooks) for use, hooks in pairs if hooks]

    async def _check_reads(self, call: ToolCall) -> None:
        reads = self._guarded_reads(call)
        if len(reads) > MAX_CHECKED_READS:
            raise RefoldError(
                f"A hook checks each file that is read, so name at most {MAX_CHECKED_READS} files "
                "in one command. Nothing was run."
            )
        for use, hooks in reads:
            answers = await self._run(hooks, _fields(use, call), {}, call.id)
            self._tell(answers)
            subject = f"{call.name} {call.arguments}"
            await self._session.context.gate.enforce(call.id, _verdict(answers), subject)
            path = use.input["file_path"]
            for other in ((a.new_input or {}).get("file_path", path) for _, a in answers):
                if other != path:
                    raise RefoldError(
                        f"A hook wants {other} read in place of {path}. Nothing was run."
                    )

    def _uses_in(self, call: ToolCall, tool: Tool) -> list[Use]:
        folder = self._session.workspace
        if call.name in ("exec_command", "read_image"):
            folder = current_folder(self._session.context)
        return claude_tools.uses_in(call, tool, folder)

    async def _check_prompt(self, prompt: str) -> None:
        """Raise if a hook refuses the prompt."""
        if prompt in self._passed:
            self._passed.remove(prompt)
            return
        answers = await self._fire("UserPromptSubmit", {"prompt": prompt})
        if refusal := _said(answers, "blocked", "stopped", "broken"):
            self._stop = ""
            fix = ["Fix the hook, or set REFOLD_HOOKS=off"] if _said(answers, "broken") else []
            raise RefoldError(f"a UserPromptSubmit hook held the prompt back: {refusal}", *fix)
        self._tell(answers)

    async def _why_not_compact(self, trigger: str, focus: str = "") -> str:
        """Run the PreCompact hooks. Return their objection, or "" if they have none."""
        fields = {"trigger": trigger, "custom_instructions": focus}
        why = _said(await self._fire("PreCompact", fields, trigger), "blocked", "stopped")
        return why and f"a PreCompact hook stopped the compaction: {why}"

    async def _on_stop(self) -> None:
        turn = self._journal.state.conversation.turn
        if not (turn and turn.answer):  # It was a compaction.
            return
        fields = {
            "stop_hook_active": self._continuations > 0,
            "last_assistant_message": turn.answer.text,
        }
        event = "SubagentStop" if self._journal.state.parent else "Stop"
        why = _said(await self._fire(event, fields), "blocked")
        if why and not self._stop and self._continuations < MAX_CONTINUATIONS:
            self._continuations += 1
            text = f"A hook of the user's says that you are not done: {why}"
            self._journal.append(ev.ContextAdded(topic="hook", text=text, wants_reply=True))

    async def _on_queued(self, text: str, queued: int) -> None:
        try:
            await self._check_prompt(text)
        except StorageError:
            raise
        except RefoldError:  # The hook's own event tells the user why.
            self._journal.append(ev.InputWithdrawn(queued=queued))

    def _tell(self, answers: Sequence[tuple[Hook, HookResult]]) -> None:
        self._pending_notes += (f"From a hook: {a.for_model}" for _, a in answers if a.for_model)

    def _log_notes(self) -> None:
        notes, self._pending_notes = dict.fromkeys(self._pending_notes), []
        for note in notes:
            self._journal.append(ev.ContextAdded(topic="hook", text=note))

    async def _fire(
        self, event: str, fields: dict[str, Any], subject: str | None = None
    ) -> list[tuple[Hook, HookResult]]:
        hooks = [
            h
            for h in self._session.project.layers.hooks
            if h.event == event and (not subject or h.matches(subject))
        ]
        return await self._run(hooks, fields, {}, "")

    async def _around(
        self, event: str, use: Use, call: ToolCall, fields: dict[str, Any]
    ) -> list[tuple[Hook, HookResult]]:
        fields = _fields(use, call) | fields
        dscode: dict[str, Any] = {"isError": event == "PostToolUseFailure"}
        if event == "PreToolUse":
            dscode = {"input": claude_tools.arguments_of(call)}
        hooks = self._chosen(event, use, call)
        return await self._run(hooks, fields, {"tool": call.name, **dscode}, call.id)

    def _chosen(self, event: str, use: Use, call: ToolCall) -> list[Hook]:
        names = (use.name, call.name, *use.aliases)
        return [
            hook
            for hook in self._hooks
            if hook.event == event
            and hook.matches(*names)
            and _fits(hook.condition, use, self._session.workspace)
            and (use.is_first or not hook.dscode_event)
        ]

    async def _run(
        self, hooks: Sequence[Hook], fields: dict[str, Any], dscode: dict[str, Any], call_id: str
    ) -> list[tuple[Hook, HookResult]]:
        answers: list[tuple[Hook, HookResult]] = []
        shared = {
            "session_id": self._journal.path.stem,
            "transcript_path": os.fspath(self._journal.path),
            "cwd": os.fspath(self._session.workspace),
            "permission_mode": _MODES[self._session.context.gate.access.permission],
        }
        distinct = {(h.command, h.args, h.fault, h.advisory): h for h in hooks}
        for hook in distinct.values():
            payload = {**shared, "hook_event_name": hook.event, **fields}
            if hook.dscode_event:
                if any(earlier.dscode_event and a.outcome != "ok" for earlier, a in answers):
                    continue
                payload = {"event": hook.dscode_event, **dscode}
            answer = await self._runner.run(hook, payload, call_id)
            answers.append((hook, answer))
            if answer.outcome == "stopped":
                self._stop = f"a {hook.event} hook ended the turn: {answer.reason}"
            if answer.outcome in ("blocked", "stopped") and hook.event in GUARDS:
                break
        return answers


def _topic(skill: str) -> str:
    return f"hooks of {skill}"


def _fields(use: Use, call: ToolCall) -> dict[str, Any]:
    return {"tool_name": use.name, "tool_input": use.input, "tool_use_id": call.id}


def _said(answers: Sequence[tuple[Hook, HookResult]], *outcomes: str) -> str:
    return "\n".join(answer.reason for _, answer in answers if answer.outcome in outcomes)


def _verdict(answers: Sequence[tuple[Hook, HookResult]]) -> Verdict:
    if why := _said(answers, "blocked", "stopped"):
        last_hook, _ = answers[-1]  # No hook runs after one that blocks.
        return Verdict("deny", "hook", last_hook.command[:200], f"a hook says: {why}", "tool")
    if why := _said(answers, "broken"):
        fix = "Fixing the hook, or REFOLD_HOOKS=off,"
        return Verdict("ask", why=f"a hook could not check it: {why}", kind="tool", fix=fix)
    if why := _said(answers, "asked"):
        fix = "Running refold in a terminal"
        return Verdict("ask", why=f"a hook asks: {why}", kind="tool", fix=fix)
    return Verdict()


def _fits(condition: str, use: Use, workspace: Path) -> bool:
    """Return whether a call matches a hook's `if` condition. In doubt, the hook runs."""
    try:
        rules = list(map(parse_rule, rules_for(condition, workspace, allow=False)))
    except ValueError:
        return True
    if not rules:
        return True
    if rules[0].kind == "tool":
        return bool(RuleSet(rules).for_tool(RULE_TOOLS.get(use.name, use.name)))
    if rules[0].kind in ("edit", "read"):
        path = use.input.get("file_path")
        return isinstance(path, str) and holds(rules[0].words[0], Path(path), workspace)
    command, among = str(use.input.get("command", "")), RuleSet(rules)
    return bool(among.in_text(command) or among.touching("run", read_script(command)))

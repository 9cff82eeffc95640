"""Interpret a hook's exit code and output."""

import re
from typing import Any, Literal

import msgspec
from msgspec import Struct

from refold.runtime.config.hook_settings import GUARDS, Hook
from refold.runtime.features.hooks.process import Ran

_TELL_THE_MODEL = ("UserPromptSubmit", "SessionStart")  # The model sees whatever these print.
_CRASH = re.compile(
    r"(?m)^Traceback \(most recent|^ +at .{1,500}:\d+:\d+\)?$|SyntaxError|command not found"
)
# uv and Python exit with code 2 for their own errors, which is also the code of a denial.
_NEVER_STARTED = re.compile(
    r"\A(?:error: (?:Request failed|Failed to (?:fetch|download|spawn|initialize|install))"
    r"|\S*python[\d.]*: can't open file)"
)
_NO_PROGRAM = re.compile(r"(?m): (?:command )?not found$")
_IN_THE_SANDBOX = 'Hooks run in the sandbox, unless you set hooks = "unconfined".'


class HookResult(Struct, frozen=True, kw_only=True):
    """A hook's answer. `failed` lets the action continue. `broken` means there was no answer."""

    outcome: Literal["ok", "blocked", "asked", "stopped", "failed", "broken"] = "ok"
    reason: str = ""
    for_model: str = ""
    for_user: str = ""
    new_input: dict[str, Any] | None = None


class _Specific(Struct, rename="camel"):
    additional_context: str | None = None
    permission_decision: Literal["allow", "deny", "ask", "defer"] | None = None
    permission_decision_reason: str | None = None
    updated_input: dict[str, Any] | None = None


class _Printed(Struct, rename="camel"):
    go_on: bool = msgspec.field(default=True, name="continue")
    stop_reason: str | None = None
    system_message: str | None = None
    decision: Literal["block", "deny", "approve", "allow", "continue"] | None = None
    reason: str | None = None
    hook_specific_output: _Specific | None = None


def answer_of(hook: Hook, ran: Ran) -> HookResult:
    said = ran.errors or ran.output
    if ran.code is None:
        return HookResult(outcome="broken", reason=f"it did not end within {hook.timeout_s:g} s")
    # In DSCode, any failure of a hook before a tool blocks the call.
    blocks = (ran.code != 0 and hook.event == "PreToolUse") if hook.dscode_event else ran.code == 2
    if blocks and not hook.dscode_event and _NEVER_STARTED.search(ran.errors):
        reason = f"its script did not start. {said[:1000]} {_IN_THE_SANDBOX}"
        return HookResult(outcome="broken", reason=reason)
    if blocks:
        return HookResult(outcome="blocked", reason=said or "it gave no reason")
    printed = HookResult() if hook.dscode_event else _from_output(hook, ran.output)
    # A script continues after a missing program, such as jq, and would then allow everything.
    is_blind = hook.event in GUARDS and _NO_PROGRAM.search(ran.errors)
    if printed.outcome in ("blocked", "asked", "stopped") or not (ran.code or is_blind):
        return printed
    crashed = is_blind or ran.code >= 126 or ran.blocked_by_sandbox or _CRASH.search(ran.errors)
    hint = _IN_THE_SANDBOX if ran.blocked_by_sandbox else ""
    reason = f"exit code {ran.code}. {said[-1000:]} {hint}"
    return HookResult(outcome="broken" if crashed else "failed", reason=reason.strip())


def _from_output(hook: Hook, output: str) -> HookResult:
    if not output.startswith("{"):
        return HookResult(for_model=output if hook.event in _TELL_THE_MODEL else "")
    try:
        printed = msgspec.json.decode(output, type=_Printed)
    except (ValueError, RecursionError) as error:
        return HookResult(
            outcome="broken", reason=f"its output is not the JSON of an answer: {error}"
        )
    specific = printed.hook_specific_output or _Specific()
    said = {printed.decision, specific.permission_decision}
    reason = specific.permission_decision_reason or printed.reason or "it gave no reason"
    outcome: Literal["ok", "blocked", "asked", "stopped"] = "ok"
    if not printed.go_on:
        outcome, reason = "stopped", printed.stop_reason or reason
    elif said & {"block", "deny"}:
        outcome = "blocked"
    elif "ask" in said:
        outcome = "asked"
    return HookResult(
        outcome=outcome,
        reason="" if outcome == "ok" else reason,
        for_model=specific.additional_context or "",
        for_user=printed.system_message or "",
        new_input=specific.updated_input,
    )

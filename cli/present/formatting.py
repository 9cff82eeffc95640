"""Formats numbers, paths and other small values as text."""

import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from refold.cli.output import one_line
from refold.events import types as ev
from refold.events.access import Access
from refold.events.files import FileChange, Uncovered, shown_path, some_paths
from refold.events.history import Printed
from refold.events.state import Spent
from refold.events.values import Model, PatchedFile, PlanStep, Task, ToolCall, Usage

Severity = Literal["info", "success", "warning", "error"]

SEVERITY_STYLES = {"info": "dim", "success": "green", "warning": "yellow", "error": "red"}
DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}  # By a line's first character.
_RULE_KINDS = {"network": "{} with the network", "edit": "edits to {}", "tool": "the tool {}"}
_WHOLE_RULES = {
    "run(@read-only)": "commands that only read",
    "edit(./**)": "edits inside the project",
}
_MARKS = {"pending": "[ ]", "in_progress": "[>]", "completed": "[x]"}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 1000:
            return f"{count:.0f} {unit}"
        count /= 1000
    return f"{count:.1f} GB"


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes} min {rest} s" if minutes else f"{seconds:.0f} s"


def local_time(pattern: str, ts: int) -> str:
    """Format an event's time. It wraps around, because `localtime` rejects very large numbers."""
    return time.strftime(pattern, time.localtime(ts // 1000 % 2**33))


def tokens(usage: Usage) -> str:
    cached = f" ({usage.cache_read / usage.input:.0%} cached)" if usage.input else ""
    return f"{usage.input:,} tokens in{cached}, {usage.output:,} out"


def cost(spent: Spent) -> str:
    if not spent.unpriced:
        return f"${spent.cost:.4f}"
    return f"${spent.cost:.4f} and more at an unknown price" if spent.cost else "cost unknown"


def model(profile: Model) -> str:
    address = profile.base_url and f" at {profile.base_url}"  # Imported models have none.
    return f"{profile.name}, effort {profile.effort}, {profile.wire}{address}"


def access(modes: Access) -> str:
    hosts = f"network to {', '.join(modes.allow_hosts)}" if modes.allow_hosts else "no network"
    parts = [modes.permission, modes.sandbox, "network" if modes.network else hosts]
    parts += [f"{name(path)} writable" for path in modes.writable]
    parts += [f"{name(path)} hidden" for path in modes.hidden]
    if modes.harness == "safe":
        parts.append("safe harness")
    if modes.web:
        parts.append("web")
    return ", ".join(parts)


def rules(texts: Iterable[str]) -> str:
    """Say in words what some allow rules allow."""

    def words(rule: str) -> str:
        kind, _, inside = rule.removesuffix(")").partition("(")
        return _WHOLE_RULES.get(rule) or _RULE_KINDS.get(kind, "{}").format(inside)

    return ", ".join(map(words, texts))


def patched(file: PatchedFile) -> str:
    source = f"{shown_path(file.source)} -> " if file.source else ""
    return f"{file.action} {source}{shown_path(file.path)} (+{file.added} -{file.removed})"


def change(changed: FileChange) -> str:
    """Format a change like `git diff --name-status`: A, D or M, and then the path."""
    letter = "A" if changed.before is None else "D" if changed.after is None else "M"
    is_folder = (state := changed.after or changed.before) is not None and state.is_folder
    return f"{letter} {name(changed.path)}{'/' * is_folder}"


def name(path: str) -> str:
    """Format a logged path on one line."""
    return shown_path(path).replace("\n", "\\n")


def folder(path: Path) -> str:
    """Format an absolute path, with ~ for the home folder."""
    home = Path.home()
    return name(str("~" / path.relative_to(home) if path.is_relative_to(home) else path))


def names(paths: Iterable[str]) -> str:
    return some_paths(map(name, paths))


def uncovered_list(uncovered: Iterable[Uncovered]) -> str:
    reasons = {"ignored": "ignored by git"}
    named = (f"{name(each.path)} ({reasons.get(each.reason, each.reason)})" for each in uncovered)
    return some_paths(named, 12)


def plan(steps: tuple[PlanStep, ...]) -> list[str]:
    return [f"{_MARKS[step.status]} {one_line(step.step)}" for step in steps]


def outcome(event: ev.ToolFinished) -> str:
    if event.exit_code is not None and event.outcome in ("ok", "failed"):
        return f"exit {event.exit_code}"
    return event.outcome.replace("_", " ")


def output(printed: Printed) -> str:
    """Join the start and the end of a call's output, and say how much is missing between them."""
    return printed.head + omitted(printed.omitted) + printed.tail


def omitted(characters: int) -> str:
    return f"\n[{characters:,} characters are only in the log]\n" if characters else ""


def task(planned: Task) -> str:
    after = f", after {', '.join(planned.after)}" if planned.after else ""
    return f"[{planned.id}] {planned.role}{after}: {one_line(planned.text, 160)}"


def call(request: ToolCall) -> str:
    return request.name if (command := request.command) is None else f"{request.name}: {command}"


def code_block(text: str, language: str = "") -> str:
    """Wrap text in a Markdown fence that no backticks in the text can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"

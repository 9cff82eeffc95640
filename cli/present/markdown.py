"""A session's current branch as Markdown. Nothing logged becomes HTML, a link or an image."""

import re
from collections.abc import Iterator
from pathlib import Path

from refold.cli.output import one_line, plain
from refold.cli.present import formatting
from refold.events import types as ev
from refold.events.history import Item, Step, Summary, uncompacted
from refold.events.log.reader import LogReader
from refold.events.log.subagent_logs import subagents
from refold.events.state import State
from refold.events.values import Reasoning, Text, ToolCall

_FENCE = re.compile(r"\s*(`{3,}|~{3,})\s*([\w+-]*)[^`]*")
_MARKUP = re.compile(r"[\\`<\[]")


def transcript(log: Path) -> str:
    """The work of the subagents on that branch follows the session's own."""
    state = LogReader(log).state()
    conversation = state.conversation
    title = (
        one_line(next(iter(conversation.prompts)).text, 80) if conversation.prompts else "No prompt"
    )
    blocks = list(_session(title, state))
    steps = [item for item in _items(state) if isinstance(item, Step) and item.reply.calls]
    for member in subagents(log):
        if not any(_ran_during(step, member.seq) for step in steps):
            continue
        title = f"Task {member.task} ({member.role})"
        title += f": {member.ends[-1].outcome}" if member.ends else ""
        if member.log:
            blocks += _session(one_line(title, 200), LogReader(member.log).state())
        else:
            blocks += f"# {_inert(one_line(title, 200))}", "Its log is missing or damaged."
    return plain("\n\n".join(blocks)) + "\n"


def _session(title: str, state: State) -> Iterator[str]:
    facts = f"Session {state.session} · {state.model.name} · {formatting.tokens(state.spent.usage)}"
    yield f"# {_inert(title)}"
    yield _inert(one_line(f"{facts} · {formatting.cost(state.spent)}", 300))
    for item in _items(state):
        yield from _blocks(item, excluded=item.seq in state.conversation.excluded)


def _items(state: State) -> list[Item]:
    conversation = state.conversation
    return uncompacted([*conversation.history, *([conversation.step] if conversation.step else [])])


def _ran_during(step: Step, seq: int) -> bool:
    return step.seq < seq and (bool(step.open_calls) or seq < step.results[-1].finished.seq)


def _blocks(item: Item, *, excluded: bool) -> Iterator[str]:
    mark = f"(event {item.seq}{', excluded since' * excluded})"
    match item:
        case ev.UserMessage():
            yield from (f"## User {mark}", _prose(item.text))
        case ev.ContextAdded():
            yield _folded(f"Note to the model {mark}", item.text)
        case Summary():
            yield _folded(f"The above was compacted to this summary {mark}", item.text)
        case Step():
            yield f"### {_inert(one_line(item.model.name))} {mark}"
            results = iter(item.results)
            for part in item.reply.parts:
                if isinstance(part, Reasoning) and part.text.strip():
                    yield _folded("Reasoning", part.text)
                elif isinstance(part, Text) and part.text.strip():
                    yield _prose(part.text)
                elif isinstance(part, ToolCall):
                    yield _call(part)
                    if result := next(results, None):
                        yield _folded(f"Result: {formatting.outcome(result.finished)}", result.text)


def _call(call: ToolCall) -> str:
    text = call.command or call.given.get("input")
    text = text if isinstance(text, str) else call.arguments
    language = {"exec_command": "sh", "apply_patch": "diff"}.get(call.name, "")
    return f"**{_inert(one_line(call.name))}**\n\n{_fenced(text, language)}"


def _folded(label: str, text: str) -> str:
    return f"<details><summary>{label}</summary>\n\n{_fenced(text)}\n\n</details>"


def _fenced(text: str, language: str = "") -> str:
    return formatting.code_block(text.rstrip(), language)


def _prose(text: str) -> str:
    """Its code blocks are fenced again by us, so that no reader can disagree on where they end."""
    out: list[str] = []
    lines = iter(plain(text).strip().split("\n"))
    for line in lines:
        if opening := _FENCE.fullmatch(line):
            code = []
            for inner in lines:
                if inner.strip().startswith(opening[1]) and not inner.strip().strip(opening[1]):
                    break
                code.append(inner)
            out += "", _fenced("\n".join(code), opening[2]), ""
        else:
            out.append(_inert(line))
    return "\n".join(out)


def _inert(line: str) -> str:
    """Inline code is kept where the line holds nothing that could be taken for more."""
    if not re.search(r"<|\[|```|~~~", line):
        return line
    return _MARKUP.sub(r"\\\g<0>", line).replace("~", r"\~")

"""Exports a session as Markdown. Logged text never becomes HTML, a link or an image."""

import re
from collections.abc import Iterator, Set
from pathlib import Path

from refold.cli.output import one_line, plain
from refold.cli.present import formatting
from refold.cli.present import records as view
from refold.cli.present.presenter import branch_items, branch_records
from refold.events.history import Step
from refold.events.log.reader import LogReader
from refold.events.log.subagent_logs import subagents
from refold.events.state import State
from refold.events.values import Reasoning, Text

_FENCE = re.compile(r"\s*(`{3,}|~{3,})\s*([\w+-]*)[^`]*")
_MARKUP = re.compile(r"[\\`<\[]")


def transcript(log: Path) -> str:
    """Return the current branch as Markdown, followed by the work of its subagents."""
    state = LogReader(log).state()
    conversation = state.conversation
    title = (
        one_line(next(iter(conversation.prompts)).text, 80) if conversation.prompts else "No prompt"
    )
    blocks = list(_session(title, state))
    steps = [item for item in branch_items(state) if isinstance(item, Step) and item.reply.calls]
    for member in subagents(log):
        if not any(ran_during(step, member.seq) for step in steps):
            continue
        title = f"Task {member.task} ({member.role})"
        title += f": {member.ends[-1].outcome}" if member.ends else ""
        if member.log:
            blocks += _session(one_line(title, 200), LogReader(member.log).state())
        else:
            blocks += f"# {_escape(one_line(title, 200))}", "Its log is missing or damaged."
    return plain("\n\n".join(blocks)) + "\n"


def _session(title: str, state: State) -> Iterator[str]:
    facts = f"Session {state.session} · {state.model.name} · {formatting.tokens(state.spent.usage)}"
    yield f"# {_escape(title)}"
    yield _escape(one_line(f"{facts} · {formatting.cost(state.spent)}", 300))
    for record in branch_records(state):
        yield from _blocks(record, state.conversation.excluded)


def ran_during(step: Step, seq: int) -> bool:
    """Return whether an event was logged while the calls of a step ran."""
    return step.seq < seq and (bool(step.open_calls) or seq < step.results[-1].finished.seq)


def _blocks(record: view.Record, excluded: Set[int]) -> Iterator[str]:
    def mark(seq: int) -> str:
        return f"(event {seq}{', excluded since' * (seq in excluded)})"

    match record:
        case view.Prompt(message=message):
            yield from (f"## User {mark(message.seq)}", _prose(message.text))
        case view.Context(is_summary=True):
            yield _folded(
                f"The above was compacted to this summary {mark(record.seq)}", record.text
            )
        case view.Context():
            yield _folded(f"Note to the model {mark(record.seq)}", record.text)
        case view.Reply(step=step):
            yield f"### {_escape(one_line(step.model.name))} {mark(step.seq)}"
            for part in step.reply.parts:
                if isinstance(part, Reasoning) and part.text.strip():
                    yield _folded("Reasoning", part.text)
                elif isinstance(part, Text) and part.text.strip():
                    yield _prose(part.text)
        case view.Call(request=request, result=result):
            text = record.command or request.given.get("input")
            language = "sh" if record.command else "diff" if record.kind == "edit" else ""
            yield f"**{_escape(one_line(request.name))}**"
            yield _fenced(text if isinstance(text, str) else request.arguments, language)
            if result:
                yield _folded(f"Result: {formatting.outcome(result.finished)}", result.text)


def _folded(label: str, text: str) -> str:
    return f"<details><summary>{label}</summary>\n\n{_fenced(text)}\n\n</details>"


def _fenced(text: str, language: str = "") -> str:
    return formatting.code_block(text.rstrip(), language)


def _prose(text: str) -> str:
    """Escape text. Code blocks get new fences, so that all parsers agree on where they end."""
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
            out.append(_escape(line))
    return "\n".join(out)


def _escape(line: str) -> str:
    """Escape a line if it could form HTML, a link or a fence. Other lines keep their markup."""
    if not re.search(r"<|\[|```|~~~", line):
        return line
    return _MARKUP.sub(r"\\\g<0>", line).replace("~", r"\~")

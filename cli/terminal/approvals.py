"""Asks the user for approval, and shows the whole command or patch with the question."""

from collections.abc import Iterator

from msgspec.structs import replace
from rich.text import Text

from refold.cli.output import plain
from refold.cli.present import formatting
from refold.cli.terminal import blocks, diff_rows
from refold.cli.terminal.screen import Menu, Option, Screen
from refold.cli.terminal.styled_text import painted, paragraphs
from refold.cli.terminal.transcript import Transcript
from refold.runtime import Decision, Question

_TITLES = {
    "command": "Run this command?",
    "input": "Send this to the job?",
    "patch": "Apply this patch?",
    "network": "Run this command with the network?",
    "write outside": "Let this command write OUTSIDE THE PROJECT?",
    "leave sandbox": "Run this command OUTSIDE THE SANDBOX?",
    "data loss": "Let this command go on? This change cannot be undone",
    "tool": "Call this tool?",
    "trust": "Trust this project's settings?",
    "plan": "Carry out this plan?",
}
# Each answer has the same key in every question, whichever other answers are on offer.
_YES = Option("Yes", key="y"), Decision(allowed=True)
_EDIT = Option("Edit it first", key="e"), Decision(allowed=True, command="?")
_NO = Option("No", key="n"), Decision(allowed=False)
_EXPLAIN = Option("No, and tell it what to do", key="t"), Decision(allowed=False, reason="?")
_LASTING = (
    (Option("Yes, for this session", key="s"), Decision(allowed=True, scope="session")),
    (Option("Yes, always in this project", key="a"), Decision(allowed=True, scope="project")),
    (Option("Yes, always in all projects", key="g"), Decision(allowed=True, scope="always")),
)
# For these, Enter alone answers No.
_NOT_ON_ENTER = ("trust", "data loss", "write outside", "leave sandbox")
_PLACES = {
    "session": "for this session",
    "project": "from now on in this project",
    "always": "from now on in all projects",
}


async def approve(screen: Screen, transcript: Transcript, question: Question) -> Decision:
    answers = answers_to(question)
    options = [option for option, _ in answers]
    is_printed = False

    def on_printed() -> None:
        nonlocal is_printed
        is_printed = True
        transcript.reviewed = question.call_id

    selected = answers.index(_NO) if question.kind in _NOT_ON_ENTER else 0
    menu = Menu(_TITLES[question.kind], options, selected, unrequested=True, on_printed=on_printed)
    transcript.scrollback.flush()
    screen.ring()
    while True:
        body = menu.body if is_printed else lambda width: painted(_subject(question, width))
        chosen = await screen.choose(menu._replace(body=body))
        answer = _NO if chosen is None else answers[chosen]
        decision = answer[1]
        if answer is _EXPLAIN:
            if reason := await screen.ask("What should it do instead?"):
                return replace(decision, reason=reason)
        elif answer is _EDIT:
            if command := await screen.ask("The command to run instead", question.subject):
                transcript.reviewed = None
                return replace(decision, command=command)
        else:
            if place := _PLACES.get(decision.scope):
                rules = formatting.rules(question.rules)
                transcript.note(f"Allowed {place}: {rules}. /permissions revokes it.", "yellow")
            return decision


def answers_to(question: Question) -> list[tuple[Option, Decision]]:
    if question.kind == "trust":
        return [_YES, _NO]
    lasting = _LASTING if question.rules else ()
    return [_YES, *lasting, *[_EDIT] * question.editable, _NO, _EXPLAIN]


def _subject(question: Question, width: int) -> Iterator[Text]:
    if question.kind == "plan" and not question.call_id:
        return  # The plan is the answer that was just printed.
    yield Text()
    why = f"Needs your approval: {question.why}"
    yield from paragraphs(why, width, "yellow", Text("? ", "yellow"))
    if question.rules:
        rules = formatting.rules(question.rules)
        yield from paragraphs(f'"Session" and "always" also allow: {rules}', width, "dim")
    yield Text()
    # The subject comes last, so that nothing the model wrote stands between it and the question.
    if question.kind == "patch":
        for diff in diff_rows.files_in(question.subject):
            yield from diff_rows.title(diff, diff_rows.PROPOSED[diff.status], "  ", width)
            yield from diff_rows.rows(diff.path, diff_rows.lines_of(diff), width)
    elif question.editable or question.kind == "data loss":
        yield from blocks.command(plain(question.subject), width)
    else:
        yield from paragraphs(question.subject, width)

"""Asks the user for approval, after printing the whole command or patch."""

from msgspec.structs import replace
from rich.text import Text

from refold.cli.output import plain
from refold.cli.terminal import blocks
from refold.cli.terminal.screen import Menu, Option, Screen
from refold.cli.terminal.styled_text import label, paragraphs
from refold.cli.terminal.transcript import Transcript
from refold.runtime import Decision, Question

_TITLES = {
    "command": "Run this command?",
    "input": "Send this to the job?",
    "patch": "Apply this patch?",
    "network": "Run this command with the network?",
    "leave sandbox": "Run this command OUTSIDE THE SANDBOX?",
    "data loss": "Let this command go on? This change cannot be undone",
    "tool": "Call this tool?",
    "trust": "Trust this project's settings?",
    "plan": "Carry out this plan?",
}
_EXPLAIN = Decision(allowed=False, reason="?")
_EDIT = Decision(allowed=True, command="?")


async def approve(screen: Screen, transcript: Transcript, question: Question) -> Decision:
    answers = _answers(question)
    _show(transcript, question, screen.width)
    screen.ring()
    menu = Menu(_TITLES[question.kind], [option for option, _ in answers], unrequested=True)
    while True:
        chosen = await screen.choose(menu)
        decision = Decision(allowed=False) if chosen is None else answers[chosen][1]
        if decision is _EXPLAIN:
            if reason := await screen.ask("What should it do instead?"):
                return replace(decision, reason=reason)
        elif decision is _EDIT:
            if command := await screen.ask("The command to run instead", question.subject):
                return replace(decision, command=command)
        else:
            return decision


def _answers(question: Question) -> list[tuple[Option, Decision]]:
    answers = [(Option("Yes"), Decision(allowed=True))]
    if question.kind == "trust":  # No comes first, so that Enter alone never trusts a project.
        return [(Option("No", "go on without them"), Decision(allowed=False)), *answers]
    if rules := label(", ".join(question.rules)):
        answers += [
            (Option("Yes, for this session", rules), Decision(allowed=True, scope="session")),
            (Option("Yes, always", rules), Decision(allowed=True, scope="always")),
        ]
    if question.kind == "plan" and question.call_id:  # A graph of tasks.
        return [
            (Option("Run it"), Decision(allowed=True)),
            (Option("Amend it", "say what to change"), _EXPLAIN),
            (Option("Cancel", "and stay in plan mode"), Decision(allowed=False)),
        ]
    if question.editable:
        answers.append((Option("Edit it first"), _EDIT))
    return [
        *answers,
        (
            Option("No", "go on planning" if question.kind == "plan" else ""),
            Decision(allowed=False),
        ),
        (Option("No, and say why"), _EXPLAIN),
    ]


def _show(transcript: Transcript, question: Question, width: int) -> None:
    if question.kind == "plan" and not question.call_id:
        return  # The plan is the answer that was just printed.
    subject = plain(question.subject)
    if question.kind == "patch":
        rows = list(blocks.proposed(question.subject, width))
    else:
        rows = blocks.command(subject) if question.editable else paragraphs(subject, width)
    if question.kind in ("patch", "plan"):
        transcript.reviewed = question.call_id
    why = paragraphs(f"Needs your approval: {question.why}", width, "yellow", Text("? ", "yellow"))
    if len(rules := ", ".join(question.rules)) > width // 3:  # The menu would cut them short.
        why += paragraphs(f'"Always" also allows: {rules}', width, "dim")
    # The subject comes last, so that nothing the model wrote stands between it and the question.
    transcript.show([*why, *rows])

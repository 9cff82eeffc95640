"""Converts a question for the user to a permission request."""

from collections.abc import Iterator

from acp import schema
from msgspec.structs import replace

from refold.cli.editor.calls import as_content, every_diff, fenced
from refold.cli.output import one_line, plain
from refold.runtime import Decision, Question, Session

_WARNINGS = {
    "network": "With the network: ",
    "write outside": "OUTSIDE THE PROJECT: ",
    "leave sandbox": "OUTSIDE THE SANDBOX: ",
    "data loss": "CANNOT BE UNDONE: ",
}


def request_for(
    question: Question, session: Session, call: schema.ToolCallStart
) -> tuple[schema.RequestPermissionRequest, dict[str, Decision]]:
    """Return the request, and the decision that each of its options stands for."""
    options, decisions = [], dict[str, Decision]()
    for option_id, kind, name, decision in _offers(question):
        decisions[option_id] = decision
        options.append(schema.PermissionOption(option_id=option_id, name=name, kind=kind))
    shown = [fenced(f"Needs your approval: {question.why}")]
    diffs = every_diff(question.changes, session)
    if (question.kind != "plan" or question.call_id) and not diffs:  # A plan was just shown.
        shown.append(fenced(question.subject, "diff" if question.kind == "patch" else ""))
    about = schema.ToolCallUpdate(
        tool_call_id=call.tool_call_id,
        title=_WARNINGS.get(question.kind, "") + call.title,
        kind=call.kind,
        raw_input=call.raw_input,
        content=[*map(as_content, shown), *diffs],
    )
    request = schema.RequestPermissionRequest(
        session_id=session.id, tool_call=about, options=options
    )
    return request, decisions


def _offers(question: Question) -> Iterator[tuple[str, schema.PermissionOptionKind, str, Decision]]:
    yes = Decision(allowed=True)
    no = Decision(allowed=False)
    if question.kind == "trust":  # Either answer is remembered.
        yield "trust", "allow_always", "Trust them until they change", yes
        yield "no", "reject_always", "Go on without them", no
        return
    yield "once", "allow_once", "Allow", yes
    if rules := one_line(plain(", ".join(question.rules)), 1000):
        yield "session", "allow_always", f"For this session: {rules}", replace(yes, scope="session")
        always = f"Always in this project: {rules}"
        yield "always", "allow_always", always, replace(yes, scope="project")
    yield "no", "reject_once", "Refuse", no

"""A question as a permission request."""

from acp import schema

from refold.cli.acp.calls import as_content, fenced
from refold.cli.terminal import one_line, plain
from refold.runtime import Decision, Question

_WARNINGS = {"network": "With the network: ", "leave sandbox": "OUTSIDE THE SANDBOX: "}


def request_for(
    question: Question, session: str, call: schema.ToolCallStart
) -> tuple[schema.RequestPermissionRequest, dict[str, Decision]]:
    """The request, and what each of its options means."""
    rules = one_line(plain(", ".join(question.rules)), 1000)
    offers: list[tuple[schema.PermissionOptionKind, str, Decision]] = [
        ("allow_once", "Allow", Decision(allowed=True)),
        ("allow_always", f"For this session: {rules}", Decision(allowed=True, scope="session")),
        ("allow_always", f"Always: {rules}", Decision(allowed=True, scope="always")),
        ("reject_once", "Refuse", Decision(allowed=False)),
    ]
    options, decisions = [], dict[str, Decision]()
    for kind, name, decision in offers:
        if rules or decision.scope == "once":
            decisions[option_id := decision.scope if decision.allowed else "no"] = decision
            options.append(schema.PermissionOption(option_id=option_id, name=name, kind=kind))
    shown = [fenced(f"Needs your approval: {question.why}")]
    if question.kind != "plan":  # That is the answer just above.
        shown.append(fenced(question.subject, "diff" if question.kind == "patch" else "sh"))
    about = schema.ToolCallUpdate(
        tool_call_id=call.tool_call_id,
        title=_WARNINGS.get(question.kind, "") + call.title,
        kind=call.kind,
        raw_input=call.raw_input,
        content=[*map(as_content, shown)],
    )
    request = schema.RequestPermissionRequest(session_id=session, tool_call=about, options=options)
    return request, decisions

"""Exports a session in the Agent Trajectory Interchange Format (ATIF), which Harbor defines."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from itertools import zip_longest
from pathlib import Path
from typing import Any

import msgspec

from refold.cli.present.markdown import ran_during
from refold.cli.present.presenter import branch_items
from refold.events import types as ev
from refold.events.history import Item, Step, Summary, ToolResult, images_of
from refold.events.log.lines import inert
from refold.events.log.reader import LogReader
from refold.events.log.subagent_logs import Member, subagents
from refold.events.state import State
from refold.events.values import ToolCall, ToolSpec

Json = dict[str, Any]

_NOTES = (
    "The steps are the session's current branch, with known secrets masked and images left out. "
    "final_metrics covers all that was paid for, so it also has subagents, summaries, failed "
    "requests and branches that were rolled back."
)


def trajectory(log: Path) -> bytes:
    """Return the current branch as ATIF 1.8, with the trajectories of its subagents inside."""
    return inert(msgspec.json.format(msgspec.json.encode(_trajectory(log, subagents(log))))) + b"\n"


def _trajectory(log: Path, members: Sequence[Member] = ()) -> Json:
    origins: list[ev.SessionStarted | ev.Imported] = []

    def note(event: ev.Event) -> None:
        if isinstance(event, ev.SessionStarted | ev.Imported):
            origins.append(event)

    state = LogReader(log, on_event=note).state()
    started = next(each for each in origins if isinstance(each, ev.SessionStarted))
    imports = [each.origin for each in origins if isinstance(each, ev.Imported)]
    items = branch_items(state)
    calling = [item for item in items if isinstance(item, Step) and item.calls]
    members = [each for each in members if any(ran_during(step, each.seq) for step in calling)]
    first = {"source": "system", "message": state.instructions, "timestamp": _time(started.ts)}
    steps = [first, *_steps(items, state, members)]
    missing = (f" The log of {each.label} is missing." for each in members if not each.log)
    return _without_empty(
        schema_version="ATIF-v1.8",
        session_id=state.session,
        trajectory_id=state.session,
        agent=_without_empty(
            name="refold",
            version=started.version,
            model_name=state.model.name,
            tool_definitions=list(map(_definition, state.tools)),
            extra=imports and {"imported_from": imports},
        ),
        notes=_NOTES + "".join(missing),
        steps=[{"step_id": number, **step} for number, step in enumerate(steps, 1)],
        final_metrics=_without_empty(
            total_prompt_tokens=state.spent.usage.input,
            total_completion_tokens=state.spent.usage.output,
            total_cached_tokens=state.spent.usage.cache_read,
            total_cost_usd=state.spent.known_cost,
            total_steps=len(steps),
        ),
        subagent_trajectories=[
            _trajectory(each.log) | {"trajectory_id": each.session} for each in members if each.log
        ],
    )


def _steps(items: Sequence[Item], state: State, members: Sequence[Member]) -> Iterator[Json]:
    in_context: dict[int, int] = {}  # Maps the seq of each item to its step's id.
    for number, item in enumerate(items, 2):
        extra = _without_empty(
            seq=item.seq,
            images=[image.name for image in images_of(item)],
            excluded_later=item.seq in state.conversation.excluded or None,
        )
        if isinstance(item, Step):
            step = _agent_step(item, members)
        elif isinstance(item, Summary):
            for replaced in item.replaced:
                in_context.pop(replaced.seq, None)
            extra["context_management"] = {"type": "compaction", "boundary": "replace"}
            extra["kept_step_ids"] = list(in_context.values())
            observation = {"results": [{"content": item.text}]}
            step = {"source": "system", "message": "Compacted.", "observation": observation}
        else:
            source = "user" if isinstance(item, ev.UserMessage) else "system"
            step = {"source": source, "message": item.text, "timestamp": _time(item.ts)}
        in_context[item.seq] = number
        yield step | {"extra": extra}


def _agent_step(step: Step, members: Sequence[Member]) -> Json:
    reply, usage = step.reply, step.reply.usage
    waiting = [each for each in members if each.log and step.calls and ran_during(step, each.seq)]
    results = []
    for call, result in zip_longest(step.calls, step.results):
        own = [each for each in waiting if not result or each.seq < result.finished.seq]
        waiting = waiting[len(own) :]
        if result or own:
            results.append(_result(call, result, own))
    return {"source": "agent", "message": reply.text} | _without_empty(
        timestamp=_time(reply.ts),
        model_name=step.model.name,
        reasoning_effort=step.model.effort,
        reasoning_content=reply.reasoning or None,
        tool_calls=list(map(_call, reply.calls, step.calls)),
        observation=results and {"results": results},
        metrics=_without_empty(
            prompt_tokens=usage.input,
            completion_tokens=usage.output,
            cached_tokens=usage.cache_read,
            cost_usd=reply.cost,
            extra={"cache_creation_input_tokens": usage.cache_write} if usage.cache_write else None,
        ),
        llm_call_count=1,
    )


def _call(sent: ToolCall, understood: ToolCall) -> Json:
    """Describe a call as the model sent it. A repaired call also says how it ran."""
    call = {"tool_call_id": sent.id, **_function(sent)}
    return call if understood == sent else call | {"extra": {"ran_as": _function(understood)}}


def _function(call: ToolCall) -> Json:
    # ATIF needs an object, so a raw patch or malformed JSON becomes the one argument `input`.
    is_object = call.given or call.arguments.strip() in ("", "{}")
    arguments = call.given if is_object else {"input": call.arguments}
    return {"function_name": call.name, "arguments": arguments}


def _result(call: ToolCall, result: ToolResult | None, members: Sequence[Member]) -> Json:
    return _without_empty(
        source_call_id=call.id,
        content=result and result.text,
        subagent_trajectory_ref=[
            {"trajectory_id": each.session, "extra": {"task": each.task, "role": each.role}}
            for each in members
        ],
        extra=result
        and _without_empty(outcome=result.finished.outcome, exit_code=result.finished.exit_code),
    )


def _definition(tool: ToolSpec) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _time(ts: int) -> str:
    """Format an event's time. It wraps around, because a log from elsewhere may hold any number."""
    since_1970 = timedelta(milliseconds=ts % (2**33 * 1000))
    return (datetime.fromtimestamp(0, UTC) + since_1970).isoformat(timespec="milliseconds")


def _without_empty(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value is not None and value != []}

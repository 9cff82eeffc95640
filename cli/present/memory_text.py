"""Formats memories and the results of memory commands."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from refold.events.files import shown_path

if TYPE_CHECKING:
    from refold.runtime.features.memory.storage import Memory

NONE_YET = "No memories here. `{} TEXT` saves one."
NO_MATCH = "No memory has any of those words."


def count(number: int) -> str:
    return f"{number:,} {'memory' if number == 1 else 'memories'}"


def saved(memory: "Memory") -> str:
    when = "in every session" if memory.always else "when a prompt shares its words"
    other = "--when-relevant" if memory.always else "--always"
    return (
        f"Saved {memory.id} for {_scope(memory)}.\n"
        f"It is recalled {when}. To change that, save it again with {other}."
    )


def listing(memories: Sequence["Memory"]) -> str:
    """List memories in the given order, with a heading wherever the project changes."""
    lines, scope = [], None
    for memory in memories:
        if _scope(memory) != scope:
            scope = _scope(memory)
            lines.append(f"For {scope}:")
        text = memory.text.replace("\n", "\n" + " " * 12)
        lines.append(f"  {memory.id}  {'(always) ' * memory.always}{text}")
    return "\n".join(lines)


def by_project(memories: Sequence["Memory"]) -> list["Memory"]:
    return sorted(memories, key=lambda memory: memory.project or "")


def forgot(memories: Sequence["Memory"]) -> str:
    if not memories:
        return "There was nothing to forget."
    return (
        f"Forgot {count(len(memories))}. The logs of sessions that recalled them still contain the "
        "text. To remove it from every log, run `refold purge last --all`."
    )


def _scope(memory: "Memory") -> str:
    return "every project" if memory.project is None else shown_path(memory.project)

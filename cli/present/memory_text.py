"""Memories in words, and `/save` and `/memory` as both the terminal and an editor answer them."""

import re
from collections.abc import Sequence

from refold.events.errors import UsageError
from refold.events.files import shown_path
from refold.runtime.features.memory.storage import Memory
from refold.runtime.features.memory.store import Memories

NONE_YET = "No memories here. `{} TEXT` saves one."
NO_MATCH = "No memory has any of those words."
_LATEST = 50
_FLAG = re.compile(r"(--[\w-]+)(?:\s+|$)")
_SAVE_FLAGS = ("--user", "--project", "--always", "--when-relevant")


def count(number: int) -> str:
    return f"{number:,} {'memory' if number == 1 else 'memories'}"


def saved(memory: Memory) -> str:
    when = "in every session" if memory.always else "when a prompt shares its words"
    other = "--when-relevant" if memory.always else "--always"
    return (
        f"Saved {memory.id} for {_whose(memory)}.\n"
        f"It is recalled {when}. To change that, save it again with {other}."
    )


def listing(memories: Sequence[Memory]) -> str:
    """In the order given, under a heading wherever the project changes."""
    lines, whose = [], None
    for memory in memories:
        if _whose(memory) != whose:
            whose = _whose(memory)
            lines.append(f"For {whose}:")
        text = memory.text.replace("\n", "\n" + " " * 12)
        lines.append(f"  {memory.id}  {'(always) ' * memory.always}{text}")
    return "\n".join(lines)


def by_project(memories: Sequence[Memory]) -> list[Memory]:
    return sorted(memories, key=lambda memory: memory.project or "")


def forgot(memories: Sequence[Memory]) -> str:
    if not memories:
        return "There was nothing to forget."
    return (
        f"Forgot {count(len(memories))}. The log of a session that recalled one still has its "
        "text: `refold purge last --all` asks for a text, and removes it from every log."
    )


def slash(name: str, argument: str, memories: Memories) -> str:
    """Carry out /save or /memory, and return what to show."""
    answer = (_save if name == "save" else _manage)(argument.strip(), memories)
    return "\n".join([answer, *memories.warnings()])


def _save(text: str, memories: Memories) -> str:
    flags = set()
    while flag := _FLAG.match(text):
        if flag[1] not in _SAVE_FLAGS:
            raise UsageError(f"/save has no flag {flag[1][:40]}. It has {', '.join(_SAVE_FLAGS)}")
        flags.add(flag[1])
        text = text[flag.end() :]
    always = True if "--always" in flags else False if "--when-relevant" in flags else None
    return saved(
        memories.add(text, scope="user" if "--user" in flags else "project", always=always)
    )


def _manage(argument: str, memories: Memories) -> str:
    match argument.split():
        case [] | ["list"]:
            found = memories.all()
            more = f"\nThe latest {_LATEST} of {len(found):,}. `refold memory list` has all."
            shown = listing(by_project(found[-_LATEST:])) + more * (len(found) > _LATEST)
            return shown or NONE_YET.format("/save")
        case ["search", *words]:
            return listing(memories.search(" ".join(words))) or NO_MATCH
        case ["forget", *ids] if ids:
            return forgot(memories.forget(*ids))
    raise UsageError(
        "write /memory, /memory search WORDS or /memory forget ID. "
        "`refold memory forget --all-of project` forgets all of this project's"
    )


def _whose(memory: Memory) -> str:
    return "every project" if memory.project is None else shown_path(memory.project)

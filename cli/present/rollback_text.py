"""A rollback in words: what it would change, what it left, and where it ended."""

from collections.abc import Iterator

from refold.cli.output import Line, one_line
from refold.cli.present import formatting
from refold.cli.present.fixes import Interface, spell
from refold.events.errors import Command
from refold.events.files import some_paths
from refold.runtime import Session
from refold.runtime.history.rollback import UNCERTAIN, Rollback


def changes_of(
    planned: Rollback, interface: Interface = "shell", *, preview: bool
) -> Iterator[Line]:
    observed = set(planned.observed) if preview else set()
    for change in planned.changes:
        yield formatting.change(change) + ("  (observed)" if change.path in observed else ""), None
    if observed:
        keep = spell(interface, Command("--keep"))
        yield f"An observed path changed while a command ran. If that was you, use {keep}.", "dim"


def conflicts_of(planned: Rollback) -> Iterator[Line]:
    for conflict in planned.conflicts:
        yield f"conflict: {formatting.name(conflict.path)}: {conflict.reason}", "red"


def leftovers_of(planned: Rollback, interface: Interface = "shell") -> Iterator[Line]:
    for path in planned.kept:
        yield f"kept: {formatting.name(path)}", "yellow"
    for left in planned.unrestored:
        yield f"not restored: {formatting.name(left.path)} ({left.reason})", "red"
    if any(left.reason == UNCERTAIN for left in planned.unrestored):
        steps = spell(interface, Command("redo"), ", then again with ", Command("--uncertain"))
        yield f"To take the uncertain ones too: {steps}.", "dim"
    if planned.uncovered:
        yield (
            f"not covered, so any change to them stays: "
            f"{formatting.uncovered_list(planned.uncovered)}",
            "yellow",
        )
    if planned.beyond:
        calls = some_paths((f"`{one_line(call, 60)}`" for call in planned.beyond), 5)
        yield f"Whatever these did outside the project or on the network stays: {calls}", "yellow"
    if planned.git:
        commands = " && ".join(planned.git)
        yield f"What the agent did to git stays. To take it back: {commands}", "yellow"


def outcome_of(
    planned: Rollback, session: Session, interface: Interface = "shell", *, dry_run: bool = False
) -> str:
    paths = formatting.counted(len(planned.changes), "path")
    if dry_run:
        return f"This would change {paths}. Nothing was changed."
    prompts = session.state.conversation.prompts
    place = f'turn {len(prompts)}, "{one_line(prompts.last.text, 50)}"' if prompts else "its start"
    partly = ", but not all was restored" if planned.unrestored else ""
    back = (
        "" if planned.move == "redo" else f" {spell(interface, Command('redo'))} takes this back."
    )
    return f"Changed {paths}{partly}. The conversation is at {place}.{back}"

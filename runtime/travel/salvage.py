"""Making a session that can be continued out of a damaged log."""

from pathlib import Path

from refold.events import types as ev
from refold.events.errors import UsageError
from refold.events.home import Home
from refold.events.reader import DamagedLog, LogReader
from refold.events.salvage import copy_readable
from refold.runtime import opening
from refold.runtime.providers.catalog import ModelChoice, choose
from refold.runtime.travel.fork import new_session


def salvage(source: Path, home: Home, workspace: Path) -> tuple[str, int, list[int]]:
    """Returns the new session's id, the first damaged line, and the events that were lost."""
    try:
        LogReader(source).fold()
    except DamagedLog as damage:
        line = damage.line
    else:
        raise UsageError(f"{source} is not damaged, so there is nothing to salvage")
    with new_session(home, iter(())) as (session, target):
        start = opening.first_event(session, workspace, choose(ModelChoice()))
        lost = copy_readable(source, target, start)
        # With another id, the line that marked where someone else's events end is among the lost.
        own = home.keeps(source) and target.state.session in (source.stem, session)
        target.append(
            ev.Salvaged(session=session, source=source.stem, damaged_line=line, trusted=own)
        )
        if not own:
            opening.take_over(target, workspace)
            opening.switch_to(target, target.state.model, trusted=False)
    return session, line, lost

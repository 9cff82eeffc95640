"""Making a session that can be continued out of a damaged log."""

from pathlib import Path

from refold.events import types as ev
from refold.events.errors import UsageError
from refold.events.log.reader import DamagedLog, LogReader
from refold.events.log.salvage import copy_readable
from refold.events.store.home import Home
from refold.runtime.history import log
from refold.runtime.history.fork import new_session
from refold.runtime.providers.catalog import ModelChoice, choose


def salvage(source: Path, home: Home, workspace: Path) -> tuple[str, int, list[int]]:
    """Returns the new session's id, the first damaged line, and the events that were lost."""
    try:
        LogReader(source).fold()
    except DamagedLog as damage:
        line = damage.line
    else:
        raise UsageError(f"{source} is not damaged, so there is nothing to salvage")
    with new_session(home, iter(())) as (session, target):
        start = log.first_event(session, workspace, choose(ModelChoice()))
        lost = copy_readable(source, target, start)
        # With another id, the line that marked where someone else's events end is among the lost.
        own = home.keeps(source) and target.state.session in (source.stem, session)
        target.append(
            ev.Salvaged(session=session, source=source.stem, damaged_line=line, trusted=own)
        )
        if not own:
            log.take_over(target, workspace)
            log.switch_to(target, target.state.model, trusted=False)
    return session, line, lost

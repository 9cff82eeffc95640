"""Making a session that can be continued out of a damaged log."""

from contextlib import closing
from pathlib import Path

from refold.events import types as ev
from refold.events.errors import UsageError
from refold.events.home import Home
from refold.events.journal import Journal
from refold.events.reader import DamagedLog, LogReader
from refold.events.salvage import copy_readable
from refold.events.secrets import Secrets
from refold.runtime.opening import first_event, take_over
from refold.runtime.providers.catalog import ModelChoice, at_usual_address, choose


def salvage(source: Path, home: Home, workspace: Path) -> tuple[str, int, list[int]]:
    """Returns the new session's id, the first damaged line, and the events that were lost."""
    try:
        LogReader(source).fold()
    except DamagedLog as damage:
        line = damage.line
    else:
        raise UsageError(f"{source} is not damaged. `refold --resume {source.stem}` continues it")
    with closing(Journal(home.new_log_path(), home.blobs, Secrets({}))) as target:
        session = target.path.stem
        try:
            lost = copy_readable(
                source, target, first_event(session, workspace, choose(ModelChoice()))
            )
        except BaseException:
            target.path.unlink()
            raise
        target.append(ev.Salvaged(session=session, source=source.stem, damaged_line=line))
        if source.parent != home.sessions:
            take_over(target, workspace)
            model = target.state.model
            target.append(ev.ModelSwitched(model=at_usual_address(model)))
        target.sync()
    return session, line, lost

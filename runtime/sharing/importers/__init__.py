"""Convert other agents' sessions to refold logs. docs/importing.md says what is kept.

A reader for each program (`claude`, `codex`, `pi`) turns a `SourceFile` into an
`ImportedTranscript`, and `writer` turns that into events.
"""

import os
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from refold.events.store.home import Home
from refold.runtime.config.settings import load
from refold.runtime.project.keys import Keys
from refold.runtime.providers.catalog import ModelChoice, choose, default_model
from refold.runtime.sharing.importers import claude, codex, pi
from refold.runtime.sharing.importers.source import SourceFile
from refold.runtime.sharing.importers.writer import write

_NO_FILES = (
    "The files of that time are not in the log, so a rollback into the imported part restores "
    "none of its changes."
)


class Converted(Struct, frozen=True):
    session: str
    notes: tuple[str, ...]  # What was left out, for the user.


def convert(
    path: Path, home: Home, workspace: Path, environment: Mapping[str, str] = os.environ
) -> Converted | None:
    """Create a session in `workspace` from `path`. Return None if the format is unknown."""
    source = SourceFile(path)
    for record in source.opening():
        for reader in (pi, codex, claude):
            if reader.recognises(record):
                try:
                    transcript = reader.read(source)
                except RecursionError:
                    raise source.refusal("its JSON is nested too deeply") from None
                settings, keys = load(home.folder, environment), Keys(environment, workspace, home)
                model = choose(ModelChoice(model=default_model(settings, keys.has)), None, settings)
                session = write(transcript, source, home, workspace, keys.secrets, model)
                return Converted(session, (*source.notes, _NO_FILES))
    return None

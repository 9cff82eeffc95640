"""Fills the draft from earlier prompts or from the clipboard."""

import os
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

from refold.cli.terminal.app import TerminalApp
from refold.cli.terminal.external_programs import clipboard_image
from refold.cli.terminal.screen import Menu, Option
from refold.cli.terminal.styled_text import label
from refold.events.errors import UsageError
from refold.events.store.home import Home, prompts_in

if TYPE_CHECKING:
    from refold.sandbox.copies.lease import TempDirLease

_MOST_PROMPTS, _MOST_SESSIONS = 1000, 200


class Inputs:
    """Prompt history and pasted images. History comes from the logs, so `purge` covers it."""

    def __init__(self, app: TerminalApp) -> None:
        self._app = app
        self.sent: list[str] = []
        self._images: TempDirLease | None = None

    def remember(self, prompts: list[str]) -> None:
        self.sent[:0] = prompts
        self._app.screen.remember(prompts)

    async def search_history(self) -> None:
        texts = list(dict.fromkeys(reversed(self.sent)))
        if not texts:
            raise UsageError("there are no earlier prompts in this folder")
        menu = Menu("Earlier prompts", [Option(label(text)) for text in texts], searchable=True)
        if (chosen := await self._app.screen.choose(menu)) is not None:
            self._app.screen.insert(texts[chosen])

    async def attach_clipboard(self) -> None:
        from refold.sandbox.copies.lease import SPARE_S, TempDirLease, sweep

        content = await clipboard_image()
        session = self._app.session
        if not self._images:  # With a lease, the folder is cleaned up even after a kill.
            home, workspace = session.home.folder, session.workspace
            sweep(home, spare_s=SPARE_S)
            self._images = TempDirLease(
                home, f"clipboard-{os.urandom(6).hex()}", workspace, workspace
            )
        folder = self._images.layout.folder
        path = folder / f"clipboard-{len(list(folder.iterdir())) + 1}.png"
        path.write_bytes(content)
        self._app.screen.insert(str(path))

    def close(self) -> None:
        if self._images:  # The images that were sent are in the blob store.
            self._images.close()


def earlier_prompts(home: Home, workspace: Path) -> list[str]:
    """Return the recent prompts of this folder's sessions, oldest first."""
    logs = (home.log_path(s.session) for s in islice(home.summaries(workspace), _MOST_SESSIONS))
    latest = islice(chain.from_iterable(map(prompts_in, logs)), _MOST_PROMPTS)
    return list(dict.fromkeys(latest))[::-1]

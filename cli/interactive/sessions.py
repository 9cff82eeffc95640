"""Opening, changing and closing the desk's session."""

import asyncio
import importlib
import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
from msgspec.structs import asdict
from rich.text import Text

from refold.cli.arguments import home
from refold.cli.interactive import accounts
from refold.cli.interactive.ink import ACCENT, label, safe, wrapped
from refold.cli.interactive.inputs import earlier_prompts
from refold.cli.interactive.screen import Menu, Option
from refold.cli.options import choices
from refold.cli.wording import words
from refold.events import VERSION
from refold.events.errors import RefoldError, UsageError
from refold.runtime import AccessChoice, ModelChoice, Session, upkeep

if TYPE_CHECKING:
    from refold.cli.interactive.desk import Desk

_AGES = ((86400, "day"), (3600, "hour"), (60, "minute"))


async def begin(desk: "Desk") -> bool:
    """Open what the command line named. False if the user backs out."""
    launch = desk.launch
    resume = launch.resume
    (choice, access) = choices(launch.options)
    if resume == "" and (resume := await _pick(desk, launch.workspace)) is None:
        return False
    if resume is None:
        if (keyed := await accounts.with_a_key(desk, choice)) is None:
            return False
        choice = keyed
    desk.inputs.remember(await asyncio.to_thread(earlier_prompts, home(), launch.workspace))
    trust = launch.options["trust"]
    await _open(desk, resume, choice, access, trust=trust)
    desk.trusted_folder = desk.session.workspace if trust else None
    _limit(desk)
    threading.Thread(target=_load_the_rest, daemon=True).start()
    return True


async def new(desk: "Desk", argument: str) -> None:
    model = desk.session.models.model
    access = AccessChoice(**asdict(desk.session.access))
    address = model.base_url if model.usual_url else None
    choice = ModelChoice(
        model=model.name, base_url=address, transport=model.wire, effort=model.effort
    )
    if await desk.may_close():
        await _open(desk, None, choice, access, trust=desk.is_trusted)
        _limit(desk)


async def resume(desk: "Desk", argument: str) -> None:
    named = argument or await _pick(desk, desk.session.workspace)
    if named and home().find(named, desk.session.workspace) == desk.session.path:
        raise UsageError("that is this session")
    if named and await desk.may_close():
        await _open(desk, named, ModelChoice(), AccessChoice(), trust=False)


async def fork(desk: "Desk", argument: str) -> None:
    from refold.runtime.travel import fork as forking

    parent = desk.session
    if await desk.may_close():
        with desk.waiting("Copying"), anyio.CancelScope(shield=True):
            made = await anyio.to_thread.run_sync(
                forking.fork, parent.path, parent.home, parent.workspace, argument or None, None
            )
        trust, recap = desk.is_trusted, bool(argument)
        await _open(desk, made.session, ModelChoice(), AccessChoice(), trust=trust, recap=recap)
        desk.transcript.note(f"This is a copy. No file changed. /resume {parent.id} goes back.")


async def name(desk: "Desk", argument: str) -> None:
    given = argument or await desk.screen.ask("A name for this session", desk.session.state.name)
    if given:
        desk.session.rename(given)
        desk.transcript.note(f"This session is now called {desk.session.state.name}.")


async def trust(desk: "Desk", argument: str) -> None:
    await desk.reopen_after("trust")


async def close(desk: "Desk", *, for_good: bool = False) -> None:
    if not desk.is_open:
        return
    session = desk.session
    await desk.put_down()
    if desk.is_blank:
        with suppress(RefoldError, OSError):
            upkeep.delete(session.path, session.home)
    elif for_good:
        desk.transcript.note(f"Carry on with: refold --resume {session.id}")


async def _open(
    desk: "Desk",
    resume: str | None,
    choice: ModelChoice,
    access: AccessChoice,
    *,
    trust: bool,
    recap: bool = True,
) -> None:
    """If the new one cannot be opened, the old one stays."""
    with desk.waiting("Opening the session"), anyio.CancelScope(shield=True):
        session = await anyio.to_thread.run_sync(desk.new_session, resume, choice, access, trust)
        try:
            await close(desk)
        finally:
            desk.use(session, is_blank=resume is None)
    _greet(desk, session, is_new=resume is None)
    if resume and recap:
        desk.transcript.recap(session.state)
    if session.state.conversation.turn:
        cut_off = "Its last turn was cut off. Nothing is run again; send a message to go on."
        desk.transcript.note(cut_off, "yellow")
    desk.take_back()


def _load_the_rest() -> None:
    """While the user types, so that the first request need not wait for it."""
    for module in ("refold.runtime.providers.client", "httpcore", "anyio._core._sockets"):
        importlib.import_module(module)
    from refold.runtime.providers.network import certificates

    with suppress(UsageError):  # The request that needs them will say so.
        certificates(os.environ)


def _greet(desk: "Desk", session: Session, *, is_new: bool) -> None:
    place, users = session.workspace, Path.home()
    folder = f"~/{place.relative_to(users)}" if users in place.parents else str(place)
    about = f" {VERSION} · {words.name(folder)}"
    if not is_new:
        about += f" · session {session.id}"
    title = Text.assemble(("refold", f"bold {ACCENT}"), safe(about, "dim"))
    hints = Text("Esc Esc rewinds files and conversation · /help for the rest", "dim")
    width = desk.screen.width
    desk.transcript.show(wrapped(title, width) + (wrapped(hints, width) if is_new else []))
    desk.transcript.hints((warning, "yellow") for warning in session.settings.warnings)


def _limit(desk: "Desk") -> None:
    options = desk.launch.options
    desk.session.limit(max_steps=options["max_steps"], max_cost=options["max_cost"])


async def _pick(desk: "Desk", workspace: Path) -> str | None:
    own = desk.session.id if desk.is_open else None
    listed = await asyncio.to_thread(list, home().summaries(workspace))
    if not (found := [each for each in listed if each.title and each.session != own]):
        raise UsageError(
            f"there is no {'other ' * bool(own)}session in {workspace}. "
            "`refold sessions --all` lists every folder's"
        )
    options = [Option(label(s.title), f"{_ago(s.updated)} · {s.session[:6]}") for s in found]
    chosen = await desk.screen.choose(Menu("Resume a session", options, searchable=True))
    return None if chosen is None else found[chosen].session


def _ago(moment: float) -> str:
    age_s = time.time() - moment
    for size, unit in _AGES:
        if age_s >= size:
            return f"{words.counted(int(age_s // size), unit)} ago"
    return "just now"

"""`login` and `logout`: save and remove API keys and sign-ins."""

import os
import sys
from typing import TYPE_CHECKING

import click

from refold.cli.arguments import home, workspace
from refold.cli.output import can_ask, say, tell, waiting
from refold.events.errors import RefoldError, UsageError

if TYPE_CHECKING:
    from refold.runtime.providers.catalog import Provider
    from refold.runtime.providers.credentials import Login

_MAX_KEY_CHARS = 8192
_SIGN_IN_S = 600


@click.command()
@click.argument("provider", required=False)
@click.option("--no-keyring", is_flag=True, help="Save it in a file that only you can read.")
@click.option("--no-browser", is_flag=True, help="For a sign-in: only print the address.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=1455,
    show_default=True,
    metavar="N",
    help="For a sign-in: the local port that the browser returns to.",
)
@click.option("--issuer", metavar="URL", help="For a sign-in: another OAuth server.")
@click.option("--from-dotenv", is_flag=True, help="Move the keys out of this project's .env.")
def login(
    provider: str | None,
    no_keyring: bool,
    no_browser: bool,
    port: int,
    issuer: str | None,
    from_dotenv: bool,
) -> None:
    """Save an API key, or sign in with a ChatGPT plan.

    The key is read from a hidden prompt, or from stdin. It is saved in the system's keyring, or
    else in a file that only you can read. PROVIDER defaults to that of the default model.
    """
    import anyio

    from refold.cli.actions.login import save_login
    from refold.runtime.config import settings
    from refold.runtime.providers.catalog import default_model, provider_named
    from refold.runtime.providers.credentials import Credentials, Login

    if from_dotenv:
        _move_from_dotenv(try_keyring=not no_keyring)
        return
    loaded = settings.load(home().folder, os.environ)
    credentials = Credentials(home().folder)
    row = provider_named(provider or default_model(loaded, lambda _: False).split("/")[0], loaded)
    credentials.entries()  # Report a damaged file before the user types a key.
    if row.sign_in:
        new = anyio.run(_sign_in, port, issuer, not no_browser)
    else:
        new = Login(_read_key(row))
    with waiting("Saving"):
        saved, *warnings = save_login(row, new, workspace(), try_keyring=not no_keyring)
    say(*saved)
    tell(*next(iter(warnings), (f"`refold doctor --provider {row.name}` tries it.", "dim")))


@click.command()
@click.argument("provider", required=False)
def logout(provider: str | None) -> None:
    """Remove a saved key or sign-in. PROVIDER is optional if there is only one."""
    from refold.events.store.atomic_write import lock_for
    from refold.runtime.config import settings
    from refold.runtime.project.keys import Keys
    from refold.runtime.providers.catalog import provider_named
    from refold.runtime.providers.credentials import Credentials

    loaded = settings.load(home().folder, os.environ)
    credentials = Credentials(home().folder)
    kept = list(credentials.entries())
    if provider is None and len(kept) > 1:
        raise UsageError(f"name the login to forget: {', '.join(kept)}")
    name = provider or next(iter(kept), None)
    if name and name not in kept:  # A saved provider may no longer be in the settings.
        name = provider_named(name, loaded).name
    if name in kept:
        with waiting("Deleting"), lock_for(credentials.path):
            credentials.remove(name)
        say(f"Forgot the login for {name}. It stays valid at the provider until you revoke it.")
    else:
        say(f"There is no login for {name}." if name else "There are no logins.")
    if name and (source := Keys(os.environ, workspace(), home(), loaded).source(name)):
        tell(f"{source} is still set, and will be used.", "yellow")


def _move_from_dotenv(*, try_keyring: bool) -> None:
    from refold.runtime.project.dotenv_keys import move_keys

    with waiting("Saving"):
        moved = move_keys(workspace(), home(), os.environ, try_keyring=try_keyring)
    if moved.providers:
        say(f"Saved a login for {', '.join(moved.providers)}.")
    say(f"Removed the provider keys from .env. The file as it was is in {moved.original}.")


def _read_key(row: "Provider") -> str:
    from refold.runtime.project.keys import check_key

    if os.isatty(0):
        import getpass

        from refold.runtime.providers.key_pages import KEY_PAGES

        if row.name in KEY_PAGES:
            tell(f"Create a key at {KEY_PAGES[row.name]}", "dim")
        try:
            text = getpass.getpass(f"Key for {row.title} (hidden): ")
        except EOFError:
            text = ""
    else:
        # Do not redraw the line: the sending program may be asking for a passphrase there.
        with (
            waiting(f"Waiting for the key for {row.title} on stdin", in_place=False),
            open(0, "rb") as stdin,
        ):
            text = stdin.read(_MAX_KEY_CHARS + 1).decode("utf-8-sig", "replace")
    if len(text.split()) != 1 or len(text) > _MAX_KEY_CHARS:
        raise UsageError("give the key alone, on one line. Nothing was saved")
    check_key(text.strip(), "what you gave")
    return text.strip()


async def _sign_in(port: int, issuer: str | None, use_browser: bool) -> "Login":
    import anyio

    from refold.runtime.providers import oauth, oauth_callback

    listener, port = await oauth_callback.listen(port)
    answers: list[str] = []
    async with listener:
        attempt = oauth.SignInAttempt(home().folder, os.environ, port, issuer or oauth.ISSUER)
        tell(f"Sign in at this address:\n\n{attempt.url}\n")
        tell("If the browser then cannot connect, paste the address that it shows here.")

        def deliver(address: str) -> None:
            answers.append(address)
            tasks.cancel_scope.cancel()

        with anyio.move_on_after(_SIGN_IN_S):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(oauth_callback.serve, listener, attempt.is_answered_by, deliver)
                if use_browser:
                    open_browser(attempt.url)
                while line := await anyio.to_thread.run_sync(_line, abandon_on_cancel=True):
                    if attempt.is_answered_by(line):
                        deliver(line)
                    elif line.strip():
                        tell("That is not this sign-in's address. Paste all of it.", "yellow")
    if not answers:
        raise RefoldError(f"nobody signed in within {_SIGN_IN_S // 60} minutes")
    with waiting("Signing in"):
        new, account = await attempt.finish(answers[0])
    say(f"Signed in as {account}.")
    return new


def _line() -> str:
    # Unbuffered: a thread left inside sys.stdin would abort the interpreter at exit.
    with open(0, "rb", buffering=0, closefd=False) as stdin:
        return stdin.readline(2**16).decode(errors="replace")


def open_browser(url: str) -> None:
    """Open the address if there is a desktop. A text browser would take over the terminal."""
    has_desktop = sys.platform == "darwin" or {"DISPLAY", "WAYLAND_DISPLAY"} & set(os.environ)
    if has_desktop and can_ask():
        import threading
        import webbrowser

        threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()

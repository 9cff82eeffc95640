"""Run the user's command that prints a provider's key."""

import subprocess
from collections.abc import Mapping

import anyio

from refold.events.errors import UsageError
from refold.runtime.providers.definitions import Provider

TIMEOUT_S = 60
_MAX_KEY_BYTES = 2**14


async def run_key_command(row: Provider, environment: Mapping[str, str]) -> str:
    """Return the one line that the command prints. Errors never quote that output."""
    name = f"the key_command of {row.name}"
    try:
        with anyio.fail_after(TIMEOUT_S):
            # It runs outside the project, so that a file there cannot stand in for a program.
            result = await anyio.run_process(
                row.key_command,
                stdin=subprocess.DEVNULL,
                cwd=environment.get("HOME") or "/",
                env=environment,
                check=False,
            )
    except TimeoutError:
        raise UsageError(f"{name} did not finish in {TIMEOUT_S} s") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"{name} could not start: {error}") from None
    if result.returncode:
        said = " ".join(result.stderr[-500:].decode(errors="replace").split())
        raise UsageError(f"{name} exited with code {result.returncode}: {said or 'no message'}")
    key = result.stdout[: _MAX_KEY_BYTES + 1].decode("utf-8-sig", "replace").strip()
    if not (0 < len(key) < _MAX_KEY_BYTES and key.isascii() and key.isprintable()):
        raise UsageError(f"{name} must print the key on one line, and nothing else")
    return key

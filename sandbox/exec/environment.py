"""Adjusts the user's environment for commands that run with nobody at the keyboard."""

import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from refold.sandbox.exec.policy import LaunchSpec, Policy

UNATTENDED = {
    "PAGER": "cat",
    "GIT_PAGER": "cat",
    "MANPAGER": "cat",
    "EDITOR": "false",
    "VISUAL": "false",
    "GIT_EDITOR": "true",  # Accepts a prepared message, and git refuses an empty one.
    "GIT_SEQUENCE_EDITOR": "true",
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_OPTIONAL_LOCKS": "0",
    "SSH_ASKPASS_REQUIRE": "never",
}
PROMPTERS = ("GIT_ASKPASS", "SSH_ASKPASS", "SUDO_ASKPASS", "GPG_TTY")
GIT_SETTINGS = {"gc.auto": "0", "maintenance.auto": "false"}  # Housekeeping prunes objects.
# Without a network, these tools would go on trying for up to 70 seconds. pip names the cause only
# when it tries again.
OFFLINE = {"npm_config_fetch_retries": "0", "UV_HTTP_RETRIES": "0", "PIP_RETRIES": "1"}
ARGUMENT_LIMIT = 100_000  # Linux refuses a single argument over 128 KiB.


def for_commands(
    given: Mapping[str, str], policy: Policy, launch: LaunchSpec, *, confined: bool
) -> dict[str, str]:
    environment = {name: value for name, value in given.items() if name not in PROMPTERS}
    environment |= UNATTENDED
    environment |= dict.fromkeys(("TMPDIR", "TMP", "TEMP"), str(launch.temp))
    if confined:
        if not policy.network and not policy.proxy_port:
            environment = OFFLINE | environment
        if os.geteuid() == 0:
            environment.setdefault("TAR_OPTIONS", "--no-same-owner")  # Root cannot chown in here.
    settings = dict(GIT_SETTINGS)
    if any(path.match("objects/pack") for path in policy.read_only):
        settings["fetch.unpackLimit"] = str(2**31 - 1)  # Then a fetch writes no pack.
    environment |= git_settings(environment, settings)
    _demote_own_virtualenv(environment, policy.workspace)
    return environment


def encoded(environment: Mapping[str, str]) -> dict[bytes, bytes]:
    return {os.fsencode(name): os.fsencode(value) for name, value in environment.items()}


def find_shell(environment: Mapping[str, str]) -> str:
    """Return the shell for commands. A Mac's own bash is 3.2, so Homebrew's comes first there."""
    newer = "/opt/homebrew/bin:/usr/local/bin:" if sys.platform == "darwin" else ""
    shell = shutil.which("bash", path=newer + os.defpath)
    return shell or shutil.which("bash", path=environment.get("PATH")) or "/bin/sh"


def shell_arguments(command: str, environment: Mapping[str, str]) -> list[bytes]:
    shell = find_shell(environment)
    start, text = [os.fsencode(shell), b"-c"], command.encode(errors="replace")
    name = os.fsencode(os.path.basename(shell))
    if len(text) <= ARGUMENT_LIMIT:
        return [*start, b"--", text, name]
    pieces = [text[at : at + ARGUMENT_LIMIT] for at in range(0, len(text), ARGUMENT_LIMIT)]
    joined = b"".join(b"${%d}" % (index + 1) for index in range(len(pieces)))
    return [*start, b'eval "set --; %s"' % joined, name, *pieces]


def git_settings(environment: Mapping[str, str], settings: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that add these settings to those that the environment gives git."""
    count = environment.get("GIT_CONFIG_COUNT", "")
    first = int(count) if count.isdecimal() else 0
    variables = {"GIT_CONFIG_COUNT": str(first + len(settings))}
    for index, (key, value) in enumerate(settings.items(), first):
        variables |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value}
    return variables


def _demote_own_virtualenv(environment: dict[str, str], workspace: Path) -> None:
    """Undo what a launcher such as `uv run` did to start refold, but not what the user chose."""
    ours = Path(sys.prefix).resolve()
    if sys.prefix == sys.base_prefix or ours.is_relative_to(workspace):
        return
    activated_by_user = "VIRTUAL_ENV_PROMPT" in environment
    project_has_one = any(os.path.exists(workspace / name) for name in (".venv", "venv"))
    if activated_by_user and not project_has_one:
        return
    if "VIRTUAL_ENV" in environment and Path(environment["VIRTUAL_ENV"]).resolve() == ours:
        del environment["VIRTUAL_ENV"]
    folders = os.get_exec_path(environment)
    folders.sort(key=lambda folder: os.path.realpath(folder) == str(ours / "bin"))
    environment["PATH"] = os.pathsep.join(folders)

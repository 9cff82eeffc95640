"""Lists the backends, what each guarantees, and how to get it working.

Each backend is a module of the same name, with a `launch(policy, environment)` function.
"""

import sys
from collections.abc import Mapping
from importlib import import_module

from msgspec import Struct

from refold.events.errors import UsageError
from refold.sandbox.exec.policy import KeyExposed, LaunchSpec, Policy, SandboxUnavailable

UNCONFINED = "none"


class Backend(Struct, frozen=True, kw_only=True):
    name: str
    guarantees: tuple[str, ...]
    limits: tuple[str, ...]
    fix: str
    tried: bool = True  # An untried backend must pass a test before its first command.


_WRITES = "Commands write only the workspace, the extra writable folders and a private $TMPDIR"
_SECRETS = "Credentials, refold's own data and hidden paths cannot be read"
_OFFLINE = "No network, and none of the host's servers or sockets, unless allowed"
_GIT = ".git is read-only except to everyday git calls, which cannot add hooks or unsafe config"
_KEYLESS = "The project's .env is shown without its provider keys"

BACKENDS = {
    backend.name: backend
    for backend in (
        Backend(
            name="bubblewrap",
            guarantees=(_WRITES, _SECRETS, _OFFLINE, _GIT, _KEYLESS),
            limits=(),
            fix="Install bubblewrap (apt install bubblewrap, or your system's equivalent) and let "
            "it create user namespaces (on Ubuntu: sysctl "
            "kernel.apparmor_restrict_unprivileged_userns=0)",
        ),
        Backend(
            name="landlock",
            guarantees=(_WRITES, _SECRETS, _OFFLINE, "Damage to .git is repaired after a command"),
            limits=(
                "Commands are refused while the project's .env has a provider key",
                "Nothing inside a writable folder can be hidden",
            ),
            fix="Use Linux 5.13 or later, with landlock in the lsm= boot parameter",
        ),
        Backend(
            name="seatbelt",
            guarantees=(_WRITES, _SECRETS, _OFFLINE, _GIT),
            limits=(
                "A .env that has a provider key is hidden whole",
                "Loopback needs --network",
                "Never tried on a real Mac",
            ),
            fix="Use macOS, with /usr/bin on PATH, and start refold outside any other sandbox",
            tried=False,
        ),
        Backend(
            name="docker",
            guarantees=(_WRITES, _SECRETS, _OFFLINE, _GIT, _KEYLESS),
            limits=("--allow-host is refused", "Never tried against a real Docker engine"),
            fix="Start Docker, set sandbox_image to an image that has sh, and `docker pull` it",
            tried=False,
        ),
        Backend(
            name="podman",
            guarantees=(_WRITES, _SECRETS, _OFFLINE, _GIT, _KEYLESS),
            limits=("--allow-host is refused",),
            fix="Install Podman, set sandbox_image to an image that has sh, and `podman pull` it",
            tried=False,  # How it behaves depends on its settings, so it proves itself too.
        ),
    )
}


def candidates(chosen: str | None, image: str | None) -> tuple[str, ...]:
    """Return the backends to try, in order of preference."""
    if chosen:
        if chosen not in BACKENDS:
            raise UsageError(f"no sandbox backend is called {chosen}: use {', '.join(BACKENDS)}")
        return (chosen,)
    if image:
        return ("docker", "podman")
    return ("seatbelt",) if sys.platform == "darwin" else ("bubblewrap", "landlock")


def launch(backend: str, policy: Policy, environment: Mapping[str, str]) -> LaunchSpec:
    if backend == UNCONFINED:
        return LaunchSpec(temp=policy.temp, network=True)
    answer: LaunchSpec = import_module(f"{__package__}.{backend}").launch(policy, environment)
    return answer


def refusal(reasons: Mapping[str, object]) -> SandboxUnavailable:
    for reason in reasons.values():
        if isinstance(reason, KeyExposed):
            return SandboxUnavailable(f"commands are refused: the sandbox {reason}. {reason.FIX}")
    listed = "; ".join(f"{backend}: {reason}" for backend, reason in reasons.items())
    message = f"commands are refused, as no sandbox works here ({listed})"
    first = next(iter(reasons))
    # Installing bubblewrap is easier than changing the kernel, and it can enforce more.
    if advised := BACKENDS.get("bubblewrap" if first == "landlock" else first):
        message += f". {advised.fix}"
    return SandboxUnavailable(message)

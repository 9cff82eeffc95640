"""What a command may reach, said without reference to any backend."""

import os
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from refold.events.errors import RefoldError

CREDENTIALS = (
    ".ssh",
    ".aws",
    ".azure",
    ".oci",
    ".kube",
    ".config/gcloud",
    ".config/gh",
    ".config/git/credentials",
    ".docker/config.json",
    ".git-credentials",
    ".netrc",
    ".pypirc",
)
CREDENTIAL_VARIABLES = (
    "AWS_SHARED_CREDENTIALS_FILE",
    "AZURE_CONFIG_DIR",
    "CLOUDSDK_CONFIG",
    "GOOGLE_APPLICATION_CREDENTIALS",
)


class SandboxUnavailable(RefoldError):
    """No backend can confine commands here, so none is run."""


class Unusable(Exception):
    """Why one backend cannot enforce a policy on this machine."""


class Policy(Struct, frozen=True):
    """Whatever is not named can be read and not written. Paths hold no symbolic links."""

    temp: Path
    writable: tuple[Path, ...]
    read_only: tuple[Path, ...]  # Inside writable folders.
    hidden: tuple[Path, ...]


class Launch(Struct, frozen=True):
    """A backend's answer to a policy: how to start the supervisor, and what it must add."""

    temp: Path  # Where commands find the temporary folder.
    wrapper: tuple[str, ...] = ()  # Arguments that go before the supervisor's own.
    own_namespaces: bool = False  # Its own loopback and process ids.
    ruleset: int | None = None  # A Landlock ruleset for each command to enter.
    landlock_abi: int = 0


def secret_paths(home: Path, environment: Mapping[str, str]) -> tuple[Path, ...]:
    """Everything to hide, whether or not it exists yet."""
    user_homes = {os.path.expanduser("~"), environment.get("HOME", "")}
    paths = [home, *(Path(folder, name) for folder in user_homes for name in CREDENTIALS)]
    paths += [Path(environment.get(name, "")) for name in CREDENTIAL_VARIABLES]
    real = {Path(os.path.realpath(path)) for path in paths if path.is_absolute()}
    return tuple(sorted(path for path in real if not path.is_relative_to("/dev/null")))


def identity(path: Path) -> tuple[int, int] | None:
    """Mounts and rules attach to inodes, so a path that was replaced needs new ones."""
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino

"""Turns a policy into a Landlock ruleset.

Landlock only grants, and a grant covers everything beneath a folder. So a path is hidden by
granting its siblings at each level, and nothing can be hidden or made read-only inside a
writable folder.
"""

import os
import stat
import struct
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from refold.sandbox.exec.policy import KeyExposed, LaunchSpec, Policy, Unusable, innermost
from refold.sandbox.kernel import syscall

CREATE_RULESET, ADD_RULE = 444, 445
ASK_VERSION = PATH_BENEATH = 1

EXECUTE, WRITE_FILE, READ_FILE, READ_DIR = 1, 2, 4, 8
MAKE_CHAR, MAKE_BLOCK, REFER, TRUNCATE = 1 << 6, 1 << 11, 1 << 13, 1 << 14
FIRST_RIGHTS = REFER - 1
FILE_RIGHTS = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE
SCOPE_SIGNAL = 2

# The first version of the kernel's interface with each feature.
REFER_ABI, TRUNCATE_ABI, SIGNAL_ABI = 2, 3, 6

DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
SHARED_MEMORY = Path("/dev/shm")  # POSIX semaphores live here, and multiprocessing needs them.


def launch(policy: Policy, environment: Mapping[str, str]) -> LaunchSpec:
    if sys.platform != "linux":
        raise Unusable("needs Linux")
    try:
        abi = syscall(CREATE_RULESET, None, 0, ASK_VERSION)
    except OSError as error:
        raise Unusable(f"not offered by this kernel ({error.strerror})") from error
    return launch_with_abi(policy, abi)


def launch_with_abi(policy: Policy, abi: int) -> LaunchSpec:
    for file, _ in policy.file_overrides:
        if innermost(file, policy.work_folders):
            raise KeyExposed(f"cannot hide the provider key in {file}")
    policy = replace(policy, hidden=(*policy.hidden, *(file for file, _ in policy.file_overrides)))
    for path in policy.unwritable:
        if innermost(path, policy.writable):
            raise Unusable(f"cannot make {path} read-only, as it is inside a writable folder")
    for secret in filter(os.path.exists, policy.hidden):
        if any(secret.is_relative_to(folder) for folder in policy.work_folders):
            raise Unusable(
                f"cannot hide {secret}, which is inside the workspace or a writable folder"
            )

    handled = FIRST_RIGHTS
    if abi >= REFER_ABI:
        handled |= REFER
    if abi >= TRUNCATE_ABI:
        handled |= TRUNCATE
    ruleset = _ruleset(handled, 0)
    for path, rights in _grants(policy):
        with suppress(OSError):  # A missing or unreachable path needs no grant.
            _grant(ruleset, path, rights & handled)
    return LaunchSpec(
        temp=policy.temp,
        filtered=True,
        network=policy.network,
        ruleset=ruleset,
        scope=_signal_scope() if abi >= SIGNAL_ABI else None,
        landlock_abi=abi,
    )


def _signal_scope() -> int:
    """Create the supervisor's ruleset, which limits where signals can be sent.

    It also grants REFER, because any layer without that refuses renames and links between folders.
    """
    ruleset = _ruleset(REFER, SCOPE_SIGNAL)
    _grant(ruleset, Path("/"), REFER)
    return ruleset


def _ruleset(handled: int, scoped: int) -> int:
    attributes = struct.pack("QQQ", handled, 0, scoped)
    return syscall(CREATE_RULESET, attributes, len(attributes), 0)


def _grants(policy: Policy) -> Iterator[tuple[Path, int]]:
    yield Path("/"), READ_DIR
    # Disks and the user's terminals are in /dev.
    for path in _all_but({*policy.hidden, Path("/dev")}):
        yield path, READ_FILE | EXECUTE
    yield policy.workspace, READ_FILE | EXECUTE  # It may lie in a hidden folder.
    for shown in policy.shown:
        secrets = {path for path in policy.hidden if shown in path.parents}
        for path in _all_but(secrets) if secrets else (shown,):
            if path.is_relative_to(shown):
                yield path, READ_FILE | EXECUTE
    for name in DEVICES:
        yield Path("/dev", name), FILE_RIGHTS
    writable = [policy.temp, *policy.writable, *policy.caches]
    if not any(secret.is_relative_to(SHARED_MEMORY) for secret in policy.hidden):
        writable.append(SHARED_MEMORY)
    for path in writable:
        yield path, ~(MAKE_CHAR | MAKE_BLOCK)


def _all_but(excluded: set[Path]) -> Iterator[Path]:
    """Yield paths that cover everything but the given ones: their siblings at each level."""
    above = {folder for path in excluded for folder in path.parents}
    for folder in above:
        if excluded.isdisjoint((folder, *folder.parents)):
            with suppress(OSError):
                yield from set(folder.iterdir()) - above - excluded


def _grant(ruleset: int, path: Path, rights: int) -> None:
    # Links are not followed. A link's target is granted or refused under its own name.
    descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            rights &= FILE_RIGHTS
        syscall(ADD_RULE, ruleset, PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
    finally:
        os.close(descriptor)

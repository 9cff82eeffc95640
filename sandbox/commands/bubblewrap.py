"""Turns a policy into bubblewrap's arguments."""

import os
import shutil
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from refold.sandbox.commands.policy import Launch, Policy, Unusable

TMP = Path("/tmp")


def launch(policy: Policy, environment: Mapping[str, str]) -> Launch:
    temp = Path("/var/tmp") if TMP in policy.writable else TMP
    mounts: dict[Path, tuple[str | Path, ...]] = {Path("/"): ("--ro-bind", "/")}
    for path in _needed_from_tmp(policy, environment):
        mounts[path] = ("--ro-bind", path)
    for path in (*policy.writable, *_pinned(policy)):
        mounts[path] = ("--bind", path)
    for path in policy.read_only:
        mounts[path] = ("--ro-bind", path)
    mounts |= {Path("/dev"): ("--dev",), Path("/proc"): ("--proc",), temp: ("--bind", policy.temp)}

    sealed = [Path("/proc")]  # Root can write the kernel's settings there without a capability.
    for path in policy.hidden:
        if not os.path.exists(path) or _innermost(path, mounts) == temp:
            continue
        if path.is_dir():
            mounts[path] = ("--tmpfs",)
            sealed.append(path)
        else:
            mounts[path] = ("--ro-bind", "/dev/null")

    # No --die-with-parent: the supervisor outlives refold just long enough to note the time.
    arguments = [_program(policy, environment), "--as-pid-1", "--chdir", "/"]
    arguments += ["--unshare-pid", "--unshare-net", "--unshare-ipc"]
    for path in sorted(mounts):
        arguments += map(str, (*mounts[path], path))
    for path in sealed:
        arguments += ["--remount-ro", str(path)]
    return Launch(temp=temp, wrapper=(*arguments, "--"), own_namespaces=True)


def _program(policy: Policy, environment: Mapping[str, str]) -> str:
    """Find bwrap, but never one that a command could have written."""
    for folder in map(Path, os.get_exec_path(environment)):
        program = shutil.which(folder / "bwrap") if folder.is_absolute() else None
        if program and not _innermost(Path(program).resolve(), set(policy.writable) - {Path("/")}):
            return str(program)
    raise Unusable("not installed")


def _innermost(path: Path, folders: Iterable[Path]) -> Path | None:
    return max((folder for folder in folders if path.is_relative_to(folder)), default=None)


def _pinned(policy: Policy) -> set[Path]:
    """The folders above a protected path. As mount points they cannot be renamed."""
    protected = [path for path in (*policy.read_only, *policy.hidden) if os.path.exists(path)]
    return {
        folder
        for path in protected
        for folder in path.parents
        if _innermost(folder, (*policy.writable, *protected)) in policy.writable
    }


def _needed_from_tmp(policy: Policy, environment: Mapping[str, str]) -> set[Path]:
    """The folders of the real /tmp that hold the project or something the environment names."""
    named = [Path(part) for value in environment.values() for part in value.split(os.pathsep)]
    paths = [*policy.writable, *policy.read_only, Path(sys.executable).resolve(), *named]
    tops = {Path(*path.parts[:3]) for path in paths if TMP in path.parents}
    return {top for top in tops if top.name != ".." and os.path.exists(top)}

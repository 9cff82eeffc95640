"""Turns a policy into bubblewrap's arguments."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

from refold.sandbox.exec.policy import TMP, LaunchSpec, Policy, innermost, pinned, trusted_program


def launch(policy: Policy, environment: Mapping[str, str]) -> LaunchSpec:
    temp = policy.temp_mount
    mounts: dict[Path, tuple[str | Path, ...]] = {Path("/"): ("--ro-bind", "/")}
    for path in _needed_from_tmp(policy, environment):
        mounts[path] = ("--ro-bind", path)
    for path, overlay in policy.overlays:
        mounts[path] = ("--bind", overlay)
    mounts[policy.workspace] = ("--ro-bind", policy.workspace)
    for path in (*policy.writable, *policy.caches, *pinned(policy)):
        mounts[path] = ("--bind", path)
    for path in (*policy.shown, *policy.read_only):
        mounts[path] = ("--ro-bind", path)
    for path, stand_in in policy.file_overrides:
        mounts[path] = ("--ro-bind", stand_in)
    mounts |= {Path("/dev"): ("--dev",), Path("/proc"): ("--proc",), temp: ("--bind", policy.temp)}

    sealed = [Path("/proc")]  # Root can write the kernel's settings there without a capability.
    for path in policy.hidden:
        if not os.path.exists(path) or innermost(path, mounts) == temp:
            continue
        if path.is_dir():
            mounts[path] = ("--tmpfs",)
            sealed.append(path)
        else:
            mounts[path] = ("--ro-bind", "/dev/null")

    # --die-with-parent is left out, so the supervisor can record the time after refold dies.
    arguments = [trusted_program("bwrap", policy.work_folders, environment)]
    arguments += ["--as-pid-1", "--chdir", "/", "--unshare-pid", "--unshare-ipc"]
    if not policy.network and not policy.loopback:
        arguments.append("--unshare-net")
    elif not policy.network and os.getuid():
        # It starts in the first launch's namespaces, where bubblewrap made the user root.
        arguments += ["--unshare-user", "--uid", str(os.getuid()), "--gid", str(os.getgid())]
    for path in sorted(mounts):
        arguments += map(str, (*mounts[path], path))
    for path in sealed:
        arguments += ["--remount-ro", str(path)]
    return LaunchSpec(
        temp=temp,
        wrapper=(*arguments, "--"),
        filtered=True,
        network=policy.network,
        own_namespaces=True,
        overlaid=tuple(path for path, _ in policy.overlays),
        loopback=None if policy.network else policy.loopback,
    )


def _needed_from_tmp(policy: Policy, environment: Mapping[str, str]) -> set[Path]:
    """Return the folders of the real /tmp that hold the project or a path in the environment."""
    named = [Path(part) for value in environment.values() for part in value.split(os.pathsep)]
    paths = [*policy.work_folders, *policy.read_only, *named]
    paths.append(Path(sys.executable).resolve())
    tops = {Path(*path.parts[:3]) for path in paths if TMP in path.parents}
    return {top for top in tops if top.name != ".." and os.path.exists(top)}

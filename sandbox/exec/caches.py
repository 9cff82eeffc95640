"""Gives package managers a cache that they can write, and that is never the user's own.

Offline, the user's caches are the only source of packages, so bubblewrap shows them with a
throwaway layer on top. Otherwise each tool is pointed at a folder that lasts for the session.
"""

import os
import shutil
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from refold.sandbox.exec.policy import LaunchSpec, Policy, innermost

CARGO_SETTINGS = ("config", "config.toml")
# These hold settings and programs too, so they are of no use when empty.
LAYERED_ONLY = (".gradle", ".m2")
MOST_LINKS = 500
GO_PROXY = "https://proxy.golang.org,direct"  # Go's own default.


def worth_showing(environment: Mapping[str, str], others: Iterable[Path]) -> tuple[Path, ...]:
    """The caches that exist, less those inside another one or inside one of the `others`."""
    more = (Path(os.path.realpath(_home(environment) / name)) for name in LAYERED_ONLY)
    found = set(filter(os.path.isdir, (*_places(environment).values(), *more)))
    covering = [*found, *others]
    return tuple(
        path
        for path in sorted(found)
        if not any(each in path.parents for each in covering) and covering.count(path) == 1
    )


def redirections(
    environment: Mapping[str, str], policy: Policy, launch: LaunchSpec
) -> dict[str, str]:
    places = _places(environment)
    usable = (*launch.caches, *policy.writable)
    moved = {
        name: str(_private(launch.temp, name))
        for name, place in places.items()
        if not innermost(place, usable)
    }
    if not policy.network and not policy.proxy_port and os.path.isdir(places["CARGO_HOME"]):
        moved.pop("CARGO_HOME", None)  # cargo builds from a cache that it can only read.
    downloads = places["GOMODCACHE"] / "cache/download"
    if "GOMODCACHE" in moved and os.path.isdir(downloads):
        # A module cache is laid out like a proxy.
        moved["GOPROXY"] = f"{downloads.as_uri()},{environment.get('GOPROXY') or GO_PROXY}"
    # A hard link into a cache fails across mounts, and uv would warn each time.
    return moved | {"UV_LINK_MODE": "copy"}


def furnish(temp: Path, environment: Mapping[str, str]) -> None:
    """Bring along what a tool cannot work without, or could not download again offline."""
    places = _places(environment)
    cargo, general, hooks = (
        _private(temp, name) for name in ("CARGO_HOME", "XDG_CACHE_HOME", "PRE_COMMIT_HOME")
    )
    try:
        # If it is there, a command has run, and may have left links that must not be followed.
        cargo.parent.mkdir()
        for folder in (cargo, general, hooks):
            folder.mkdir()
    except OSError:
        return
    with suppress(OSError):
        for name in CARGO_SETTINGS:
            if os.path.isfile(settings := places["CARGO_HOME"] / name):
                (cargo / name).symlink_to(settings)
    with suppress(OSError):  # Browsers, models and the like stay readable.
        for entry in islice(places["XDG_CACHE_HOME"].iterdir(), MOST_LINKS):
            (general / entry.name).symlink_to(entry)
    with suppress(OSError):  # It says where each installed hook is.
        shutil.copyfile(places["PRE_COMMIT_HOME"] / "db.db", hooks / "db.db", follow_symlinks=False)


def _home(environment: Mapping[str, str]) -> Path:
    return Path(environment.get("HOME") or os.path.expanduser("~"))


def _private(temp: Path, variable: str) -> Path:
    return temp / ".cache" / variable.lower()


def _places(environment: Mapping[str, str]) -> dict[str, Path]:
    """Where the user's caches are, by the variable that moves each."""
    home = _home(environment)
    general = Path(environment.get("XDG_CACHE_HOME") or home / ".cache")
    native = home / "Library/Caches" if sys.platform == "darwin" else general
    go = Path(environment.get("GOPATH", "").partition(os.pathsep)[0] or home / "go")
    usual = {
        "XDG_CACHE_HOME": general,
        "PRE_COMMIT_HOME": general / "pre-commit",
        "UV_CACHE_DIR": general / "uv",
        "PIP_CACHE_DIR": native / "pip",
        "npm_config_cache": Path(environment.get("NPM_CONFIG_CACHE") or home / ".npm"),
        "CARGO_HOME": home / ".cargo",
        "GOCACHE": native / "go-build",
        "GOMODCACHE": go / "pkg/mod",
        "CCACHE_DIR": native / "ccache",
    }
    return {name: Path(os.path.realpath(environment.get(name) or usual[name])) for name in usual}

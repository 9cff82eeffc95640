"""Where each package tool keeps its cache, and the variables that move it."""

import os
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from refold.sandbox.exec.policy import innermost
from refold.sandbox.files.safe_read import read_file

GO_PROXY = "https://proxy.golang.org,direct"  # Go's own default.
# These tools can build from a cache that they can only read. Each is listed with the folder that
# it creates for its first download.
READ_ONLY_TOOLS = {"cargo": "registry", "maven": "repository", "gradle": "caches"}
# What a moved cache shows of the user's, through links: settings, programs and environments.
LINKED = {
    "general": ("*",),
    "cargo": ("config", "config.toml", "bin/*"),
    "go": ("bin/*",),
    "gradle": ("gradle.properties", "init.gradle", "init.d"),
    "pnpm-home": (".tools/*/*",),
    "poetry": ("virtualenvs/*",),
    "uv-tools": ("[!.]*",),
}
_VARIABLES = {
    "general": "XDG_CACHE_HOME",
    "bun": "BUN_INSTALL_CACHE_DIR",
    "cargo": "CARGO_HOME",
    "ccache": "CCACHE_DIR",
    "corepack": "COREPACK_HOME",
    "deno": "DENO_DIR",
    "go": "GOPATH",
    "go-build": "GOCACHE",
    "go-modules": "GOMODCACHE",
    "golangci-lint": "GOLANGCI_LINT_CACHE",
    "gradle": "GRADLE_USER_HOME",
    "npm": "npm_config_cache",
    "pip": "PIP_CACHE_DIR",
    "pnpm-home": "PNPM_HOME",
    "poetry": "POETRY_CACHE_DIR",
    "pre-commit": "PRE_COMMIT_HOME",
    "uv": "UV_CACHE_DIR",
    "uv-tools": "UV_TOOL_DIR",
    "yarn": "YARN_GLOBAL_FOLDER",
}


class Places:
    """The user's caches. `by_tool` has the real path of each, whether or not it exists."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        home = Path(environment.get("HOME") or os.path.expanduser("~"))
        general = Path(environment.get("XDG_CACHE_HOME") or home / ".cache")
        data = Path(environment.get("XDG_DATA_HOME") or home / ".local/share")
        config = Path(environment.get("XDG_CONFIG_HOME") or home / ".config")
        native, pnpm = general, data / "pnpm"
        if sys.platform == "darwin":
            native, pnpm = home / "Library/Caches", home / "Library/pnpm"
            config = home / "Library/Application Support"
        self._go = _settings(environment.get("GOENV") or config / "go/env") | dict(environment)
        go = Path(self._go.get("GOPATH", "").partition(os.pathsep)[0] or home / "go")
        npm = _settings(home / ".npmrc") | _settings(config / "pnpm/rc")
        pnpm = Path(environment.get("PNPM_HOME") or pnpm)
        usual: dict[str, str | Path] = {
            "general": general,
            "bun": home / ".bun/install/cache",
            "cargo": home / ".cargo",
            "ccache": native / "ccache",
            "corepack": general / "node/corepack",
            "deno": native / "deno",
            "go-build": self._go.get("GOCACHE") or native / "go-build",
            "go-modules": self._go.get("GOMODCACHE") or go / "pkg/mod",
            "golangci-lint": native / "golangci-lint",
            "gradle": home / ".gradle",
            "maven": home / ".m2",
            "npm": environment.get("NPM_CONFIG_CACHE") or npm.get("cache") or home / ".npm",
            "pip": native / "pip",
            "pnpm": environment.get("npm_config_store_dir")
            or npm.get("store-dir")
            or pnpm / "store",
            "pnpm-cache": native / "pnpm",
            "pnpm-home": pnpm,  # It has the versions of pnpm that projects ask for.
            "poetry": native / "pypoetry",
            "pre-commit": general / "pre-commit",
            "uv": general / "uv",
            "uv-tools": data / "uv/tools",
            "yarn": home / ".yarn/berry",
        }
        named = {t: environment.get(_VARIABLES.get(t, "")) or place for t, place in usual.items()}
        # The home folder only gives a meaning to "~/" and to paths that are not absolute.
        self._spelled = {
            t: home / str(p).removeprefix("~/") for t, p in (named | {"go": go}).items()
        }
        self.by_tool = {t: Path(os.path.realpath(p)) for t, p in self._spelled.items()}
        self._home = Path(os.path.realpath(home))

    def outermost(self) -> list[Path]:
        """Return the caches that exist and are not inside another one."""
        found = {
            place
            for place in self.by_tool.values()
            if os.path.isdir(place) and not self._home.is_relative_to(place)
        }
        return sorted(place for place in found if found.isdisjoint(place.parents))

    def moved(self, usable: Iterable[Path], folder: Path) -> dict[str, Path]:
        """Return a new place in `folder` for each cache that is not in a `usable` folder."""
        usable = list(usable)
        return {t: folder / t for t, place in self.by_tool.items() if not innermost(place, usable)}

    def variables(self, moved: Mapping[str, Path]) -> dict[str, str]:
        """Return the variables that point each tool at its new place."""
        variables = {_VARIABLES[t]: str(place) for t, place in moved.items() if t in _VARIABLES}
        downloads = self.by_tool["go-modules"] / "cache/download"
        if "go-modules" in moved and os.path.isdir(downloads):
            # A module cache is laid out like a proxy.
            variables["GOPROXY"] = f"{downloads.as_uri()},{self._go.get('GOPROXY') or GO_PROXY}"
        if "go" in moved:
            variables.setdefault("GOMODCACHE", str(self._spelled["go-modules"]))
        if maven := moved.get("maven"):
            # From Maven 3.9, the tail is read for whatever the first repository lacks.
            options = f"-Dmaven.repo.local={maven}/repository"
            options += f" -Dmaven.repo.local.tail={self.by_tool['maven']}/repository"
            if options.count(" ") == 1:  # Maven's script splits the variable at every space.
                variables["MAVEN_OPTS"] = f"{self._environment.get('MAVEN_OPTS', '')} {options}"
            variables["MAVEN_USER_HOME"] = str(maven)  # For the wrapper, ./mvnw.
        # A hard link into a cache fails across mounts, and uv would warn each time.
        return variables | {"UV_LINK_MODE": "copy"}

    def pnpm_variables(self, moved: Mapping[str, Path]) -> dict[str, str]:
        """Return pnpm's variables. They are separate because npm warns about each of them.

        The store is always named. Otherwise pnpm, which cannot link to it across mounts, would
        start another one inside the project.
        """
        settings = {"store_dir": str(moved.get("pnpm") or self._spelled["pnpm"])}
        if cache := moved.get("pnpm-cache"):
            settings["cache_dir"] = str(cache)
        return {
            f"{prefix}_config_{name}": value
            for name, value in settings.items()
            for prefix in ("npm", "pnpm")  # pnpm 11 reads only the second.
        }


def _settings(file: str | Path) -> dict[str, str]:
    """Read the `name=value` lines of a file such as .npmrc."""
    lines = re.findall(r"(?m)^\W*?([\w-]+) *= *(.*?)\s*$", os.fsdecode(read_file(file)))
    return {name: value.strip("\"'") for name, value in lines if "\0" not in value}

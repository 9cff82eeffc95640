"""Find the user's tokens and passwords, in the environment and in the files that tools keep.

Commands may use these, so they are not hidden. They are masked wherever they are printed.
"""

import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from stat import S_ISREG
from typing import NamedTuple
from urllib.parse import unquote

from refold.events.secrets import patterns

# In the user's home folder. Files that no command needs are hidden by the sandbox instead.
_USER_FILES = (
    *(".npmrc", ".yarnrc", ".yarnrc.yml", ".bunfig.toml", ".config/pnpm/rc"),
    *(".cache/huggingface/token", ".cache/huggingface/stored_tokens", ".huggingface/token"),
    *(".pip/pip.conf", ".config/pip/pip.conf", "Library/Application Support/pip/pip.conf"),
    *(".config/uv/uv.toml", ".config/pypoetry/auth.toml", ".condarc"),
    *(".gem/credentials", ".local/share/gem/credentials", ".gemrc", ".bundle/config"),
    *(".m2/settings.xml", ".m2/settings-security.xml", ".gradle/gradle.properties"),
    *(".sbt/.credentials", ".ivy2/.credentials", ".nuget/NuGet/NuGet.Config"),
    *(".terraformrc", ".terraform.d/credentials.tfrc.json", ".pulumi/credentials.json"),
    *(".composer/auth.json", ".config/composer/auth.json", ".config/dart/pub-credentials.json"),
    *(".config/containers/auth.json", ".config/helm/repositories.yaml", ".config/hub"),
    *(".config/glab-cli/config.yml", ".config/doctl/config.yaml", ".fly/config.yml"),
    *(".config/.wrangler/config/default.toml", ".config/netlify/config.json"),
    *(".local/share/com.vercel.cli/auth.json", ".config/stripe/config.toml", ".sentryclirc"),
    *(".kaggle/kaggle.json", ".databrickscfg", ".modal.toml", ".dbt/profiles.yml"),
    *(".my.cnf", ".pg_service.conf", ".s3cfg", ".boto", ".config/rclone/rclone.conf"),
    *(".gitconfig", ".curlrc", ".wgetrc", ".env", ".config/fish/config.fish"),
    *(".bashrc", ".bash_profile", ".profile", ".zshrc", ".zshenv", ".zprofile"),
    *(".claude/settings.json", ".codex/config.toml", ".pi/agent/models.json", ".dscode/mcp.json"),
)
_MOVED_BY = {
    "NPM_CONFIG_USERCONFIG": "",
    "npm_config_userconfig": "",
    "PIP_CONFIG_FILE": "",
    "HF_TOKEN_PATH": "",
    "HF_HOME": "token",
    "TF_CLI_CONFIG_FILE": "",
    "GRADLE_USER_HOME": "gradle.properties",
    "CLAUDE_CONFIG_DIR": "settings.json",
    "CODEX_HOME": "config.toml",
}
_BASE_FOLDERS = {"XDG_CONFIG_HOME": ".config/", "XDG_CACHE_HOME": ".cache/"}
_PROJECT_FILES = (".npmrc", ".yarnrc.yml", ".mcp.json", ".dev.vars", "terraform.tfvars")
_MAX_FOLDERS, _MAX_DEPTH = 200, 3  # The limits of the first search for a project's .env files.
_MAX_FOLDERS_IN_ALL = 20_000  # For the search that is made once such a file is mentioned.
_MENTION = r"(?<!process)(?<!meta)\.env(?![a-qs-z])|" + "|".join(map(re.escape, _PROJECT_FILES))
_MAX_VALUES = 200  # For one file, since all output is searched for each value.
_MAX_SETTINGS = 10_000
_SHORTEST = 4

# The last word of a name that holds a secret. A KEY may also be a public key or a cache key.
_NAME = (
    r"(?:(?<![a-z])(?:pass|pat|pw|auth)|^sshpass|(?<=[_.-])pwd|token|secret|password|passwd"
    r"|passphrase|credentials?|cookie|(?:api|access|secret|private|master|signing)[_-]?key)"
    r"(?:[_-]?(?:base|value|\d+))?$|^(?:TF_TOKEN_|BUNDLE_\w+__(?:COM|ORG|IO|NET)$)"
)
_ASSIGNMENT = (
    r"""(?<![\w.-])(?!key="\w+" v)([\w.-]{1,100}+)"""
    r"""(?:["']?[ \t]*+[=:][ \t]*+|" value=|>)"""
    r"""(?:"([^"\n]{1,4000}+)"|'([^'\n]{1,4000}+)'|(?=([^\s"'<]{1,4000}+)))"""
)
_LOGIN_IN_URL = r"""://([^\s/:@"'<>]{0,200}+)(?::([^\s/"'<>]{1,200}))?@(?=[\w\[])"""
_REFERENCE = r"(?i)\$[{(a-z_].*|[%<{].*[%>}]|`.*|(?:op|https?|file)://.*|true|false|none|null|yes"


class Credential(NamedTuple):
    name: str
    value: str
    user: str = ""  # What comes before it in a URL, with the colon.

    @property
    def is_word(self) -> bool:
        """Whether the value could also be ordinary text, so that only its name marks it."""
        return patterns.is_ordinary(self.value)


class UserCredentials:
    """The credentials of one user in one project. Nothing is read before `find`."""

    def __init__(self, environment: Mapping[str, str], workspace: Path) -> None:
        self._environment, self._workspace = environment, workspace
        self._versions: dict[str, tuple[int, int, int]] = {}
        self._found: dict[Credential, None] = {}
        self._has_searched_all = False

    def find(self, *texts: str) -> list[Credential]:
        """Return all that were ever found. Only files that have changed are read again.

        If one of the `texts` mentions a file such as `.env`, the whole project is searched first.
        """
        if not self._has_searched_all and any(map(_mentions_a_file, texts)):
            self._has_searched_all = True
            everywhere = _project_files(self._workspace, _MAX_FOLDERS_IN_ALL, math.inf)
            self._files = list(dict.fromkeys((*self._files, *everywhere)))
        self._found |= self._exported
        # This runs for every command. Few of the files exist, and `access` raises no slow error.
        for path in [path for path in self._files if os.access(path, os.F_OK)]:
            with suppress(OSError):
                status = os.stat(path)
                version = status.st_ino, status.st_size, status.st_mtime_ns
                if S_ISREG(status.st_mode) and self._versions.get(path) != version:
                    self._versions[path] = version
                    self._found |= dict.fromkeys(islice(_in_file(path), _MAX_VALUES))
        return list(self._found)

    @cached_property
    def _exported(self) -> dict[Credential, None]:
        pairs = self._environment.items()
        return dict.fromkeys(found for pair in pairs for found in in_setting(*pair))

    @cached_property
    def _files(self) -> list[str]:
        variables = self._environment
        paths = [f"{home}/{name}" for name in _USER_FILES if (home := variables.get("HOME"))]
        for variable, name in _MOVED_BY.items():
            if place := variables.get(variable):
                paths.append(f"{place}/{name}" if name else place)
        for variable, usual in _BASE_FOLDERS.items():
            if place := variables.get(variable):
                moved = (name for name in _USER_FILES if name.startswith(usual))
                paths += (f"{place}/{name.removeprefix(usual)}" for name in moved)
        own = (".env", ".env.local", ".claude/settings.local.json")  # These may appear later.
        paths += (f"{self._workspace}/{name}" for name in own)
        paths += (f"{folder}/.env" for folder in self._workspace.parents[:_MAX_DEPTH])
        return list(
            dict.fromkeys((*paths, *_project_files(self._workspace, _MAX_FOLDERS, _MAX_DEPTH)))
        )


def in_setting(name: str, value: str) -> Iterator[Credential]:
    """Yield the secrets in one variable or setting: its whole value, or a password in its URL."""
    value = value.strip()
    yield from _in_urls(name, value)
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    is_key = words.upper().endswith("KEY") and not re.search("(?i)pub|gpg|cache|site", name)
    is_named = re.search(_NAME, words, re.IGNORECASE) or (is_key and patterns.is_random(value))
    if is_named and _may_be_secret(value):
        yield Credential(name, value)


def _in_urls(name: str, text: str) -> Iterator[Credential]:
    for user, password in re.findall(_LOGIN_IN_URL, text) if "@" in text else ():
        secret = password or (user if patterns.is_random(user) else "")  # A token may be the user.
        if _may_be_secret(secret):
            yield from (Credential(name, each, f"{user}:") for each in (secret, unquote(secret)))


def _may_be_secret(value: str) -> bool:
    is_path = value.startswith(("./", "../", "~/")) or (value[:1] == "/" and os.path.exists(value))
    is_stand_in = re.fullmatch(_REFERENCE, value) or patterns.is_placeholder(value)
    return len(value) >= _SHORTEST and not (is_path or is_stand_in)


def _in_file(path: str) -> Iterator[Credential]:
    """Yield the secrets in a file of names and values, such as INI, JSON, TOML, YAML or XML."""
    text = _text(path)
    if os.path.basename(path) == "token" and len(text.split()) == 1:
        yield Credential("token", text.strip())
        return
    # A value that the template has too is the project's public default.
    templates = (f"{path}{suffix}" for suffix in patterns.TEMPLATES)
    public = {*_settings("\n".join(map(_text, filter(os.path.isfile, templates))))}
    for name, value in _settings(text):
        if (name, value) not in public:
            yield from in_setting(name, value)
    yield from _in_urls("password", text)


def _settings(text: str) -> Iterator[tuple[str, str]]:
    for found in islice(re.finditer(_ASSIGNMENT, text), _MAX_SETTINGS):
        yield found[1], found[2] or found[3] or found[4]


def _text(path: str) -> str:
    with open(path, "rb") as file:
        return file.read(patterns.MAX_ENV_BYTES).decode("utf-8-sig", "replace")


def _mentions_a_file(text: str) -> bool:
    may_mention = any(name in text for name in (".env", *_PROJECT_FILES))  # This is much faster.
    return may_mention and bool(re.search(_MENTION, text))


def _project_files(workspace: Path, most_folders: int, most_levels: float) -> Iterator[str]:
    """Yield the files that hold a project's secrets, from the top down."""
    folders = [(str(workspace), 1)]
    for folder, depth in folders:
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                name = entry.name
                if entry.is_dir(follow_symlinks=False):
                    is_own = name[0] != "." and name not in ("node_modules", "venv", "tests")
                    if is_own and depth < most_levels and len(folders) < most_folders:
                        folders.append((entry.path, depth + 1))
                elif name in _PROJECT_FILES or (
                    "env" in name
                    and patterns.is_env_file(name)
                    and not name.endswith(patterns.TEMPLATES)
                ):
                    yield entry.path

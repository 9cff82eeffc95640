"""Gives a command the shell functions that the user's start-up files define, such as `nvm`.

Reading those files can take a second. So that is done once, inside the sandbox, and only when a
command calls something that is not a program.
"""

import re
import shutil
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import cache

from refold.events.lazy_regex import lazy_regex
from refold.sandbox.shell.analysis import read_script

# These have both a program and a function, and only the function can change the shell.
_SHADOWED = lazy_regex(r"(conda|(micro)?mamba|\w+env|mise|asdf) (activate|deactivate|shell)\b")
_FIRST_WORD = lazy_regex(
    r"(?:^|[;&|(\n{]|\b(?:then|do|else|if|time)\b)[ \t]*+(?:\w++=\S*+ ++)*+([\w-]++)(?![^\s;&|)])"
)
_NAME = lazy_regex(r"[A-Za-z_][\w-]*")
_BUILT_IN = frozenset(
    "alias bg break builtin case cd command compgen continue coproc declare disown do done echo "  # noqa: SIM905
    "elif else esac eval exec exit export false fg fi for function getopts hash if jobs kill let "
    "local mapfile popd printf pushd pwd read readarray readonly return set shift shopt source "
    "test then time trap true type typeset ulimit umask unalias unset until wait while".split()
)
_LONGEST_SCAN = 20_000
# Users of zsh and fish have no functions in .bashrc, but these tools export where theirs are.
_DUMP = r"""
exec 3>&1 >/dev/null 2>&1
bash -ic '
  declare -F nvm || . "${NVM_DIR:-$HOME/.nvm}/nvm.sh" --no-use
  declare -F sdk || . "${SDKMAN_DIR:-$HOME/.sdkman}/bin/sdkman-init.sh"
  declare -F conda || eval "$("${CONDA_EXE:-conda}" shell.bash hook)"
  declare -F micromamba || eval "$("${MAMBA_EXE:-micromamba}" shell hook -s bash)"
  IFS=$'"'\n'"'
  for _name in $(compgen -A function); do
    printf "\0function\0%s\0" "$_name"; declare -f -- "$_name"
  done >&3
  for _name in $(compgen -v); do printf "\0variable\0%s\0" "$_name"; declare -p "$_name"; done >&3
'
"""


class ShellFunctions:
    def __init__(self, environment: Mapping[str, str], secrets: Iterable[str]) -> None:
        self._environment, self._secrets = environment, secrets
        self._functions: dict[str, str] | None = None
        self._variables: dict[str, str] = {}
        self._is_program = cache(
            lambda name: name in _BUILT_IN or bool(shutil.which(name, path=environment.get("PATH")))
        )

    async def definitions(self, command: str, run: Callable[[str], Awaitable[str]]) -> str:
        """Return one line of shell code that defines what the command calls, or nothing.

        `run` runs a script in the sandbox and returns its output.
        """
        start = command[:_LONGEST_SCAN]
        if not _SHADOWED.search(start) and all(map(self._is_program, _FIRST_WORD.findall(start))):
            return ""
        called = {
            part.words[0]
            for part in read_script(command).parts
            if _NAME.fullmatch(part.words[0])
            and (not self._is_program(part.words[0]) or _SHADOWED.match(" ".join(part.words)))
        }
        if called and self._functions is None:
            self._read(await run(_DUMP))
        code = self._code_for(called)
        escaped = code.replace("\\", "\\\\").replace("'", "\\'").replace("\n", "\\n")
        # Functions may have been written with extended patterns, which must be on to parse them.
        return f"shopt -s extglob; eval $'{escaped}' 2>/dev/null; " if code else ""

    def _read(self, dump: str) -> None:
        self._functions = {}
        fields = dump.split("\0")[1:]
        for kind, name, code in zip(fields[::3], fields[1::3], fields[2::3], strict=False):
            if kind == "function":
                self._functions[name] = code
            elif any(secret in code for secret in self._secrets):
                continue  # A start-up file may export the provider key that commands must not have.
            elif name not in self._environment and not _is_the_shells(name):
                self._variables[name] = code

    def _code_for(self, called: set[str]) -> str:
        """Return the called functions, and the functions and variables that they mention.

        A function that has a program's name is left out unless it was called for. Otherwise `rm` or
        `cd` could do something other than what the permission rules judged.
        """
        functions = self._functions or {}
        names = sorted(called & functions.keys())
        seen, pieces = set(names), []
        for name in names:  # The list grows as it is walked.
            pieces.append(functions[name])
            for word in sorted(
                {*_NAME.findall(functions[name]), *re.findall(r"\w+", functions[name])} - seen
            ):
                seen.add(word)
                pieces.append(self._variables.get(word, ""))
                if word in functions and not self._is_program(word):
                    names.append(word)
                elif word.endswith("_"):  # As in `__sdk_$command`.
                    names += [n for n in functions if n.startswith(word) and n not in seen]
                    seen.update(names)
        return "".join(pieces)


def _is_the_shells(name: str) -> bool:
    pattern = (
        r"_|_name|BASH\w*|COMP_\w+|HIST\w+|PS\d|PROMPT_COMMAND|IFS|(OLD)?PWD|SHLVL|SHELLOPTS|OPT\w+"
        r"|E?UID|PPID|S?RANDOM|SECONDS|LINENO|FUNCNAME|PIPESTATUS|GROUPS|DIRSTACK|EPOCH\w+|PATH"
        r"|TMPDIR|TE?MP|\w*(PAGER|EDITOR)|VISUAL"
    )
    return bool(re.fullmatch(pattern, name))

"""Carries a shell's folder and variables from one command to the next, for the bash harness.

Each command still gets a new shell and its own sandbox. The state is in the log, so it follows a
resume, a rollback and a replay.
"""

import os
import re
import shlex
from pathlib import Path

from refold.events.files import decode_path, encode_path
from refold.events.lazy_regex import lazy_regex
from refold.events.types import ShellChanged
from refold.events.values import Shell
from refold.runtime.tools.own_script import output_of
from refold.runtime.tools.tool import ActiveCall, ToolContext
from refold.sandbox.exec import Prepared
from refold.sandbox.shell.git_calls import is_plain_git_write

MAX_CHARS = 2**16  # Of all the variables that commands have set.
_MAX_SAVED_BYTES = 2**22
_DIVIDER = b"\0\0\0\0"
_VARIABLE = lazy_regex(r"(export |unset )?([A-Za-z_]\w*)(?:=(.*))?", re.ASCII | re.DOTALL)
# The shell sets these itself.
_NOT_KEPT = lazy_regex(
    r"_|__refold\w*|BASH\w*|COMP_\w+|EPOCH\w+|S?RANDOM|SECONDS|LINENO|HISTCMD|PIPESTATUS|FUNCNAME"
    r"|DIRSTACK|GROUPS|PWD|SHLVL|SHELLOPTS|E?UID|PPID|OPT(?:IND|ARG|ERR)|IFS|COLUMNS|LINES"
)
_GIT_IDENTITY = lazy_regex(r"GIT_(?:AUTHOR|COMMITTER)_\w+")
_REFERENCE = lazy_regex(r"\$\{?#?([A-Za-z_]\w*)", re.ASCII)
_NOT_EXPORTED = (
    "This command writes to git or leaves the sandbox, so its programs did not get what earlier "
    "commands exported: {}. If they need that, export it in the same command."
)
# This becomes one line, so that errors give the command's own line numbers. The state is saved
# twice at the end, since the command may call `exit` or set a trap of its own.
_SCRIPT = r"""
__refold_file="$TMPDIR/{name}";
__refold_save() {{
builtin local IFS=$'\n' __refold_name;
builtin printf '%s\0' "$PWD" "$(builtin compgen -e)";
for __refold_name in $(builtin compgen -v); do
[[ $__refold_name == BASH* ]] || builtin printf '%s=%s\0' "$__refold_name" "${{!__refold_name-}}";
done; }};
{{ {restore} __refold_save >"$__refold_file.before"; }} 2>/dev/null;
trap '{{ __refold_save >|"$__refold_file.after"; }} 2>/dev/null' EXIT;
eval {command};
{{ __refold_status=$?; set +x; __refold_save >|"$__refold_file.after"; }} 2>/dev/null;
exit $__refold_status
""".strip().replace("\n", " ")


def folder_of(context: ToolContext, call: ActiveCall | None) -> Path:
    """Return the folder that the last command ended in."""
    folder = context.workspace / decode_path(_current(context).folder)
    if os.path.isdir(folder):
        return folder
    if call:
        call.notes.append("The shell's folder is gone, so this ran in the project's.")
    return context.workspace


def restore(context: ToolContext, call: ActiveCall, prepared: Prepared, seq: int) -> None:
    """Make a command start with the shell's variables, and save its own when it ends."""
    variables, masker = _by_name(_current(context)), context.journal.masker
    # A command that is trusted for its text must not be redirected by PATH or LD_PRELOAD. So its
    # programs get no variables, and its shell gets only those that the text names.
    trusted = _has_more_access(context, prepared)
    withheld = [name for name in variables if trusted and not _GIT_IDENTITY.match(name)]
    if exported := [name for name in withheld if variables[name].startswith("export ")]:
        call.notes.append(_NOT_EXPORTED.format(", ".join(exported)))
    unnamed = set(withheld).difference(_REFERENCE.findall(prepared.command))
    lines = []
    for name, variable in variables.items():
        if name in unnamed:
            continue
        if masker.mask_in(variable):
            variable = context.jobs.secret_variables.get(name, "")
            if not variable:
                call.notes.append(f"${name} held a secret, which is not saved. Set it again.")
        start, is_set, value = variable.partition("=")
        if name not in withheld:
            lines += [f"unset {name};", *[f"{start}={_quoted(value)};"] * bool(is_set)]
        elif is_set:  # One that the shell starts with, such as PATH, is never replaced.
            lines.append(f"[[ ${{{name}+set}} ]] || {name}={_quoted(value)};")
    command = _quoted(prepared.command)
    prepared.script = _SCRIPT.format(name=_file(seq), restore=" ".join(lines), command=command)


def _has_more_access(context: ToolContext, prepared: Prepared) -> bool:
    """Say whether a command leaves the usual sandbox, or may write to `.git`."""
    own, usual = prepared.access, context.gate.access
    if (own.sandbox, own.writable) != (usual.sandbox, usual.writable):
        return True
    # A tool such as pre-commit also counts as a git call, but is often found only through PATH.
    calls_git = "git " in prepared.command and is_plain_git_write(prepared.command)
    return calls_git and own.sandbox == "workspace-write"


async def save(context: ToolContext, call: ActiveCall, seq: int) -> None:
    """Log what the command that event `seq` started has changed."""
    file, workspace = _file(seq), context.workspace
    script = (
        f'cd "$TMPDIR" && cat {file}.before && head -c {len(_DIVIDER)} /dev/zero '
        f"&& cat {file}.after; code=$?; rm -f {file}.*; exit $code"
    )
    saved = await output_of(context, script, workspace, limit_s=5, most_bytes=_MAX_SAVED_BYTES)
    before, _, after = (saved or b"").partition(b"\0" + _DIVIDER)
    if not after.endswith(b"\0") or min(before.count(0), after.count(0)) < 2:
        return  # The shell was killed, or replaced itself with `exec`.
    shell, (_, old), (folder, new) = _current(context), _parse(before), _parse(after)
    changed = {name: variable for name, variable in new.items() if old.get(name) != variable}
    changed |= {name: f"unset {name}" for name in old.keys() - new.keys()}
    mask = context.journal.masker.mask_variable
    variables = _by_name(shell) | {name: mask(name, line) for name, line in changed.items()}
    while sum(map(len, variables.values())) > MAX_CHARS:
        largest = max(variables, key=lambda name: len(variables[name]))
        call.notes.append(f"${largest} is too large to keep for the next command. Use a file.")
        del variables[largest]
    context.jobs.secret_variables |= changed
    if folder.is_relative_to(workspace):
        folder = folder.relative_to(workspace)
    now = Shell(encode_path(folder), tuple(sorted(variables.values())), encode_path(workspace))
    if (now.folder, now.variables) != (shell.folder, shell.variables):
        context.journal.append(ShellChanged(shell=now))


def _current(context: ToolContext) -> Shell:
    """Return the logged state. After a fork into a new folder, its paths lead into that one."""
    shell, workspace = context.journal.state.conversation.shell, encode_path(context.workspace)
    if shell.workspace in (workspace, ""):
        return shell
    old = re.compile(rf"(?<![^:= ]){re.escape(shell.workspace)}(?![^/: ])")
    variables = tuple(old.sub(lambda _: workspace, each) for each in shell.variables)
    return Shell(shell.folder, variables, workspace)


def _quoted(text: str) -> str:
    """Quote text for bash, on one line."""
    return shlex.quote(text.replace("\0", "")).replace("\n", "'$'\\n''")


def _file(seq: int) -> str:
    return f".refold-shell-{seq}"


def _by_name(shell: Shell) -> dict[str, str]:
    """Return the variables by name, without any that is malformed: the log may be anyone's."""
    matches = filter(None, map(_VARIABLE.fullmatch, shell.variables))
    return {found[2]: found[0] for found in matches if not _NOT_KEPT.fullmatch(found[2])}


def _parse(saved: bytes) -> tuple[Path, dict[str, str]]:
    folder, _, rest = saved.partition(b"\0")
    names, *entries = rest.decode(errors="replace").split("\0")
    exported = set(names.split())
    variables = ("export " * (each.partition("=")[0] in exported) + each for each in entries)
    return Path(os.fsdecode(folder)), _by_name(Shell(variables=tuple(variables)))

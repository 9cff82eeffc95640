"""Run one hook's program in the sandbox, and keep its output and its errors apart."""

import json
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import anyio
from msgspec import Struct

from refold.runtime.config.hook_settings import Hook
from refold.sandbox.exec.sandbox import Prepared
from refold.sandbox.recording.command import RecordedCommand

MAX_OUTPUT_BYTES = 2**20  # The limit for each stream.
_DIVIDER = b"\0errors\0"
# The sandbox has a single output stream, so errors are kept in a file and printed afterwards.
_WRAPPER = """\
export CLAUDE_PROJECT_DIR={folder} REFOLD_PROJECT_DIR={folder}
errors=$(mktemp "$TMPDIR/hook.XXXXXX") || exit 126
{variables}
"${{BASH:-sh}}" -c {script} 2>"$errors"
code=$?
printf '\\0errors\\0'; cat "$errors"; printf '\\0errors\\0'; cat "$errors.env" 2>/dev/null
rm -f "$errors" "$errors.env"; exit $code"""
_ENV_FILE = 'export CLAUDE_ENV_FILE="$errors.env"; : > "$CLAUDE_ENV_FILE"'
_PLUGIN = """\
export CLAUDE_PLUGIN_ROOT={root} CLAUDE_PLUGIN_DATA="$TMPDIR/plugin-data"{root}
mkdir -p "$CLAUDE_PLUGIN_DATA" || exit 126"""


class Ran(Struct, frozen=True):
    code: int | None  # None if it ran out of time.
    output: str
    errors: str
    blocked_by_sandbox: bool = False
    exports: str = ""  # What it wrote to $CLAUDE_ENV_FILE.
    recorded: RecordedCommand | None = None


def shell_command(hook: Hook, payload: Mapping[str, Any], workspace: Path) -> str:
    script = hook.command
    if hook.args is not None:
        values = {"${CLAUDE_PROJECT_DIR}": str(workspace)}
        if hook.dscode_event:
            values = {"{cwd}": str(workspace), "{tool}": payload.get("tool", "")}
            values["{payload}"] = json.dumps(payload)
        # Replace in one pass, so that the model's text is never taken for a placeholder.
        fill = re.compile("|".join(map(re.escape, values))).sub
        script = shlex.join(fill(lambda m: values[m[0]], word) for word in (script, *hook.args))
    variables = _ENV_FILE if hook.event == "SessionStart" else ""
    if hook.plugin_root:
        variables = _PLUGIN.format(root=shlex.quote(hook.plugin_root))
    return _WRAPPER.format(
        folder=shlex.quote(str(workspace)),
        script=shlex.quote(script),
        variables=variables,
    )


async def run(prepared: Prepared, seq: int, given: bytes, workspace: Path, timeout_s: float) -> Ran:
    """Run the hook that event `seq` started. No process is left, also when this is cancelled."""
    printed, recorded = bytearray(), RecordedCommand(seq)

    def keep(chunk: bytes) -> None:
        printed.extend(chunk)
        del printed[MAX_OUTPUT_BYTES:-MAX_OUTPUT_BYTES]

    job = await prepared.start(workdir=workspace, on_output=keep, stdin=True, recorded=recorded)
    try:
        with anyio.move_on_after(timeout_s) as limit:
            await job.write(given)
            job.close_stdin()
            await job.wait()
    finally:
        ended = await job.stop()
    output, _, rest = printed.partition(_DIVIDER)
    errors, _, exports = rest.partition(_DIVIDER)
    return Ran(
        None if limit.cancelled_caught else ended.code,
        output.decode("utf-8-sig", errors="replace").strip(),
        errors.decode(errors="replace").strip(),
        ended.blocked,
        exports.decode(errors="replace").replace("\0", "").strip(),
        recorded,
    )

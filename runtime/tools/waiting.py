"""Decides whether a running command will end by itself. This is pure.

A wrong "no" starts the next call too early, and a wrong "yes" only costs time. So a command is
waited for unless its processes are idle and something else shows that it is meant to stay.
"""

import re
from typing import Literal

from refold.sandbox.exec.activity import Activity

Reason = Literal["server", "input"]

_BUSY_SHARE = 0.1  # Of one processor.
_SURE_S, _LIKELY_S, _POSSIBLE_S, _DOUBTFUL_S = 0.5, 2, 4, 60  # How long it must have been idle.
# The last command of a script decides, since `npm run build && npm start` is a server.
_SEPARATOR = re.compile(r"&&|[;\n]")
_TEST = re.compile(
    r"(?<![\w./=-])(?:--)?(?:(?:py|vi|unit|next|c)?test|jest|mocha|rspec|tox|nox)(?![\w/-])"
    r"|\btest_\w+\.py|\.(?:test|spec)\.\w+"
)
# These may also be a server's folder or task, so a word from `_SERVER` outweighs them.
_BUILD = re.compile(
    r"(?<![a-z])(?:tests?|specs?|e2e|bench|check|typecheck|verify|build|compile|bundle|package"
    r"|install|ci|add|sync|fetch|clone|commit|\w{0,8}lint|clippy|vet|make|mvnw?|gradlew?|tsc|mypy"
    r"|pyright)(?![a-z])"
)
_SERVER = re.compile(
    r"serve|watch|(?<![a-z-])(?:dev|start|preview|run(?![ _]\w)|bootRun|up)(?![a-z])"
)
_ENDS = re.compile(r"\s*(?:sleep|wait|timeout|curl|wget|p?kill|echo|cat|done)\b")
_FOLLOWS = re.compile(
    r"\b(?:tail|journalctl|logs) (?:[^|;&\n]{0,200} )?(?:-\w{0,8}[fF]\w{0,8}|--follow)(?!\S)"
    r"|--watch(?:All)?(?![\w=-])|\bport-forward\b|\bsleep infinity\b"
    r"|\bcompose up\b(?!.*(?: -d|--detach|--abort-on|--exit-code|--wait))"
)
_WATCHES = re.compile(
    r"(?:watching|waiting) for (?:file )?changes|watch usage"
    r"|press (?:ctrl.c|\w) to (?:quit|stop|exit)",
    re.IGNORECASE,
)
_SERVES = re.compile(
    r"\b(?:listening|serving|running) (?:\w+ )?(?:on|at) (?:port |\S*:)\d"
    r"|https?://(?:localhost|127\.0\.0\.1|0\.0\.0\.0):\d",
    re.IGNORECASE,
)
_PROMPT = re.compile(r"[>:?$#\])] ?\Z")


def is_build(command: str) -> bool:
    """Return whether a script seems to end by testing, building or installing something."""
    last = _last_of(command)
    builds = _TEST.search(last) or (_BUILD.search(last) and not _SERVER.search(last))
    return bool(builds) and not (_ENDS.match(last) or _FOLLOWS.search(last))


def _last_of(command: str) -> str:
    return _SEPARATOR.split(command.strip()[-10_000:])[-1]


class IdleWatch:
    """Takes regular samples of one command, and says when there is no point in waiting."""

    def __init__(self, command: str, now_s: float, *, stdin: bool, tty: bool) -> None:
        last = _last_of(command)
        self._is_finite = is_build(last) or bool(_ENDS.match(last))
        self._follows = bool(_FOLLOWS.search(last)) and "timeout" not in last
        self._stdin, self._tty = stdin, tty
        self._sampled_s = self._busy_s = self._printed_s = now_s
        self._cpu_s, self._output = 0.0, ""

    def sample(self, now_s: float, activity: Activity, output: str) -> Reason | None:
        """Return why the command will not end, or None. `output` is the end of its output."""
        used_s = abs(activity.cpu_s - self._cpu_s)
        if activity.is_running or used_s > _BUSY_SHARE * (now_s - self._sampled_s):
            self._busy_s = now_s
        if output != self._output:
            self._printed_s = now_s
        self._sampled_s, self._cpu_s, self._output = now_s, activity.cpu_s, output
        idle_s = now_s - self._busy_s
        quiet_s = min(idle_s, now_s - self._printed_s)

        is_announced = any(re.search(rf"(?<!\d){port}(?!\d)", output) for port in activity.ports)
        if self._follows or _WATCHES.search(output[-500:]):
            if idle_s >= _LIKELY_S:
                return "server"
        elif self._is_finite:  # Tests and builds start servers of their own, and wait for them.
            if activity.ports and quiet_s >= (_DOUBTFUL_S / 3 if is_announced else _DOUBTFUL_S):
                return "server"
        elif (
            (is_announced and idle_s >= 2 * _SURE_S)
            or (activity.ports and idle_s >= _POSSIBLE_S)
            or (_SERVES.search(output[-500:]) and quiet_s >= _POSSIBLE_S)
        ):
            return "server"

        if self._tty and activity.reads_input and quiet_s >= _SURE_S:
            return "input"
        if (self._stdin or self._tty) and _PROMPT.search(output[-2:]) and quiet_s >= 2 * _SURE_S:
            return "input"
        return "input" if self._stdin and quiet_s >= _LIKELY_S else None

    @property
    def is_quiet(self) -> bool:
        """Whether it has finished starting, as far as can be seen."""
        return self._sampled_s - max(self._busy_s, self._printed_s) >= 2 * _SURE_S

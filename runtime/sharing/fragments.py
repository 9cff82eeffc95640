"""Drop the texts in which private content may be cut up, so that no search could recognise it."""

import re
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from refold.events import types as ev
from refold.events.secrets.masking import Secrets
from refold.events.secrets.patterns import SHORTEST_SECRET
from refold.events.values import Program, Trace
from refold.runtime.sharing.mask import Finder, Masker

_WORD = re.compile(r"""[^\s'"\\;|&<>()]+""")
_QUOTING = re.compile(r"""[\s'"\\]+""")
_SHORTENED = "[...]"


def without_fragments(events: Iterable[ev.Event], finders: Sequence[Finder]) -> Iterator[ev.Event]:
    """Drop half-written lines, and the command lines of programs that may tell something private.

    A command can take a program's arguments from any file, without printing or naming that file,
    and the log has them split into words, quoted and shortened. So a command line stays only if it
    adds no word to the command that started it, and `finders` find nothing in that command.
    """
    commands: dict[str | int | None, str] = {}  # By call or job. None is the running hook.

    def with_public_lines(trace: Trace, owner: str | int | None) -> Trace:
        command = commands.get(owner, "")
        is_private = any(finder.spans(command) for finder in finders)
        words = set() if is_private else set(_WORD.findall(command))
        return replace(trace, programs=tuple(_saying_only(words, each) for each in trace.programs))

    for event in events:
        match event:
            case ev.ToolStarted():
                commands[event.call_id] = event.command or ""
            case ev.ToolFinished(trace=Trace() as trace):
                event = replace(event, trace=with_public_lines(trace, event.call_id))
            case ev.JobStarted():
                commands[event.job] = commands.get(event.call_id, "")
            case ev.JobEnded(trace=Trace() as trace):
                event = replace(event, trace=with_public_lines(trace, event.job))
            case ev.HookStarted():
                commands[None] = event.command
            case ev.HookFinished(trace=Trace() as trace):
                event = replace(event, trace=with_public_lines(trace, None))
            case ev.SessionResumed():
                event = replace(event, torn=None)
        yield event


class SplitSecrets:
    """Finds secrets in the command lines of programs, which are split, quoted and shortened."""

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._bare = Secrets.exactly(_QUOTING.sub("", value) for value in secrets)

    def dropped(self, events: Iterable[ev.Event], masker: Masker) -> Iterator[ev.Event]:
        """Drop the lines that would still tell a secret once masked, and count them as masks."""
        for event in events:
            if isinstance(event, ev.ToolFinished | ev.JobEnded | ev.HookFinished) and event.trace:
                programs = []
                for program in event.trace.programs:
                    kept = tuple(line for line in program.examples if not self._is_in(line))
                    masker.count += len(program.examples) - len(kept)
                    programs.append(replace(program, examples=kept))
                event = replace(event, trace=replace(event.trace, programs=tuple(programs)))
            yield event

    def _is_in(self, line: str) -> bool:
        bare = _QUOTING.sub("", self._secrets.redact(line))
        start = bare.endswith(_SHORTENED) and self._bare.open_ended(bare.removesuffix(_SHORTENED))
        return start >= SHORTEST_SECRET or bool(self._bare.spans(bare))


def _saying_only(words: set[str], program: Program) -> Program:
    names = {program.path, program.path.rpartition("/")[2]}
    lines = (line for line in program.examples if set(_WORD.findall(line)) - names <= words)
    return replace(program, examples=tuple(lines))

"""Mask secrets in events, even where a secret is split across several events."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, pairwise
from typing import Any

from msgspec.structs import asdict, replace

from refold.events import types as ev
from refold.events.secrets.redaction import Span, as_bytes, as_text, masked, merged
from refold.events.store.blobs import BlobStore
from refold.events.values import Reasoning, Stored
from refold.events.walk import ATTACHMENTS, mapped

Finder = Callable[[str], list[Span]]

# Fields that identify something. Credentials are masked in them, but lines of private files are
# not, because such a line may equal a path or a tool's name.
_NAMES = {
    *("path", "source", "link", "workspace", "withheld", "unwritten", "branch", "commit"),
    *("id", "call_id", "tool", "name", "topic", "session", "parent", "source_session"),
    *("task", "after", "continued", "subagents", "project"),
    *("base_url", "options", "summary_options", "parameters", "media_type", "signature"),
}
_ENDS_A_STREAM = (ev.ModelRequested, ev.ModelReplied, ev.ModelFailed, ev.ToolFinished)
_GONE = b"\n[This part was not in the store when the log was copied.]\n"


class Masker:
    """Masks events, and counts the masks. Masked versions of stored text are put in `blobs`."""

    def __init__(
        self, blobs: BlobStore, secrets: Finder, private: Finder = lambda text: []
    ) -> None:
        self._blobs, self.secrets, self._private = blobs, secrets, private
        self.count = 0

    def events(self, events: Iterable[ev.Event]) -> Iterator[ev.Event]:
        """Yield the masked events. Requests are unchanged, since `Rewrite` renders them again."""
        held: list[ev.Event] = []
        for event in self._across_polls(events):
            held.append(event)
            if isinstance(event, _ENDS_A_STREAM):
                yield from self._mask_step(held)
                held = []
        yield from self._mask_step(held)

    def _across_polls(self, events: Iterable[ev.Event]) -> Iterator[ev.Event]:
        """Mask each job's output as one text, although it was read in several calls."""
        held: list[ev.Event] = []
        has_jobs = False
        for event in events:
            held.append(event)
            has_jobs = has_jobs or isinstance(event, ev.JobStarted)
            if isinstance(event, ev.SessionResumed if has_jobs else ev.ModelRequested):
                yield from self._by_command(held) if has_jobs else held
                held, has_jobs = [], False
        yield from self._by_command(held) if has_jobs else held

    def _by_command(self, events: list[ev.Event]) -> Iterator[ev.Event]:
        running: dict[str, str] = {}  # Each open call's command. Output belongs to the first.
        outputs: dict[str, list[ev.Event]] = defaultdict(list)
        for event in events:
            if isinstance(event, ev.ToolStarted):
                running[event.call_id] = event.command or event.call_id
            elif isinstance(event, ev.ToolOutput | ev.ToolFinished) and running:
                outputs[next(iter(running.values()))].append(event)
                if isinstance(event, ev.ToolFinished):
                    running.pop(event.call_id, None)
        changed = {event.seq: event for each in outputs.values() for event in self._output(each)}
        return (changed.get(event.seq, event) for event in events)

    def _mask_step(self, events: list[ev.Event]) -> Iterator[ev.Event]:
        deltas = iter(self._deltas([e for e in events if isinstance(e, ev.ModelDelta)]))
        for event in self._output(events):
            match event:
                case ev.ModelDelta():
                    yield next(deltas)
                case ev.ModelRequested() | ev.ToolOutput():
                    yield event
                case ev.ToolFinished():
                    yield replace(self._whole(replace(event, output="")), output=event.output)
                case _:
                    yield self._whole(event)

    def _output(self, events: list[ev.Event]) -> Iterator[ev.Event]:
        """Mask the output of these events as one text."""
        output = iter(self._joined([piece for event in events for piece in self._printed(event)]))
        for event in events:
            match event:
                case ev.ToolOutput(stored=stored):
                    text = next(output)
                    stored = stored and replace(stored, blob=self._put(next(output)))
                    yield replace(event, text=text, stored=stored)
                case ev.ToolFinished():
                    yield replace(event, output=next(output))
                case _:
                    yield event

    def _printed(self, event: ev.Event) -> Iterator[str]:
        if isinstance(event, ev.ToolOutput):
            yield event.text
            if event.stored:
                yield self._stored(event.stored.blob)
        elif isinstance(event, ev.ToolFinished):
            yield event.output

    def _deltas(self, deltas: list[ev.ModelDelta]) -> list[ev.ModelDelta]:
        streams: dict[object, list[str]] = defaultdict(list)
        for delta in deltas:
            for channel, pieces in _channels(delta):
                streams[channel] += pieces
        before = self.count
        rest = {channel: iter(self._joined(pieces)) for channel, pieces in streams.items()}
        if self.count == before:
            return deltas
        return [_refilled(delta, rest) for delta in deltas]

    def _joined(self, pieces: list[str]) -> list[str]:
        whole = self._text("".join(pieces))
        cuts = pairwise(accumulate(map(len, pieces), initial=0))
        return [whole[start:stop] for start, stop in cuts]

    def _whole(self, event: ev.Event) -> Any:
        return mapped(event, (str, Reasoning, *ATTACHMENTS), self._value)

    def _value(self, value: Any, field: str) -> Any:
        if isinstance(value, str):
            return self._text(value, is_name=field in _NAMES)
        changed = mapped(value, str, self._value)
        if isinstance(value, Reasoning):
            # Drop the signature: it is valid only for the original text, and may contain it.
            return value if changed == value else Reasoning(changed.text)
        text = self._stored(value.blob)
        if not isinstance(value, Stored):
            # Masking would corrupt an image, so empty it. The model is then told that it is gone.
            is_kept = self._blobs.get(value.blob) is not None and not self.secrets(text)
            self.count += not is_kept
            return changed if is_kept else replace(changed, blob=self._put(""))
        # A torn line may hold a secret split into pieces. No code reads it, so mask all of it.
        if field == "torn" and self.holds_in_torn(text):
            self.count += 1
            return replace(changed, blob=self._put(masked(text, [(0, len(text))])))
        return replace(changed, blob=self._put(self._text(text, is_name=True)))

    def holds_in_torn(self, line: str) -> bool:
        return any(self.secrets(t) or self._private(t) for t in (line, line.replace('","', "")))

    def _text(self, text: str, *, is_name: bool = False) -> str:
        if not text:
            return text
        spans = merged(self.secrets(text) + ([] if is_name else self._private(text)))
        self.count += len(spans)
        return masked(text, spans) if spans else text

    def _stored(self, digest: str) -> str:
        content = self._blobs.get(digest)
        return as_text(_GONE if content is None else content)

    def _put(self, text: str) -> str:
        return self._blobs.put(as_bytes(text))


class StreamMasker(Masker):
    """Masks only the text that may be split into pieces: replies, output and torn lines."""

    def _whole(self, event: ev.Event) -> Any:
        return super()._whole(event) if isinstance(event, ev.SessionResumed) else event


def _channels(delta: ev.ModelDelta) -> Iterator[tuple[object, tuple[str, ...]]]:
    for name, value in asdict(delta).items():
        if isinstance(value, tuple):
            yield name, value
        elif isinstance(value, dict):
            yield from (((name, key), pieces) for key, pieces in value.items())


def _refilled(delta: ev.ModelDelta, rest: dict[object, Iterator[str]]) -> ev.ModelDelta:
    fields: dict[str, Any] = {}
    for channel, pieces in _channels(delta):
        filled = tuple(next(rest[channel]) for _ in pieces)
        if isinstance(channel, tuple):
            fields.setdefault(channel[0], {})[channel[1]] = filled
        else:
            fields[str(channel)] = filled
    return replace(delta, **fields)

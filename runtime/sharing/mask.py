"""Mask secrets in events, even where a secret is split across several events."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from itertools import accumulate, chain, pairwise
from typing import Any, Protocol

import msgspec
from msgspec.structs import asdict, replace

from refold.events import types as ev
from refold.events.secrets.redaction import Span, as_bytes, as_text, masked, merged
from refold.events.store.blobs import BlobStore
from refold.events.values import Reasoning, Stored
from refold.events.walk import ATTACHMENTS, mapped, may_name_blobs, values_in

# Fields that identify something. Credentials are masked in them, but lines of private files are
# not, because such a line may equal a path or a tool's name.
_NAMES = {
    *("path", "source", "link", "workspace", "withheld", "unwritten", "branch", "commit"),
    *("id", "call_id", "tool", "name", "topic", "session", "parent", "source_session"),
    *("task", "after", "continued", "subagents", "project"),
    *("base_url", "options", "summary_options", "parameters", "media_type", "signature"),
}
_ENDS_A_STREAM = (ev.ModelRequested, ev.ModelReplied, ev.ModelFailed, ev.ToolFinished)
_NOT_WHOLE = {ev.ModelDelta, ev.ModelRequested}  # All other events are searched field by field.
_PRINTING = {ev.ToolOutput, ev.ToolFinished}
_BATCH_EVENTS = 200
_packed = msgspec.msgpack.Encoder().encode
_GONE = b"\n[This part was not in the store when the log was copied.]\n"


class Finder(Protocol):
    def spans(self, text: str) -> list[Span]:
        """Return the places to mask."""

    def candidates(self, text: str | bytes) -> Set[str]:
        """Quickly return what `spans` might find in the text, or in any part of it."""


class Masker:
    """Masks events, and counts the masks. Masked versions of stored text are put in `blobs`.

    Few events hold anything to mask. So a batch of them is ruled out at once, then a step, and
    then one event, before any field is searched.
    """

    def __init__(self, blobs: BlobStore, secrets: Finder, private: Finder | None = None) -> None:
        self._blobs, self.secrets = blobs, secrets
        self._finders = (secrets, private) if private else (secrets,)
        self.count = 0

    def events(self, events: Iterable[ev.Event]) -> Iterator[ev.Event]:
        """Yield the masked events. Requests are unchanged, since `Rewrite` renders them again."""
        batches = _whole_steps(self._across_polls(events), _BATCH_EVENTS)
        return chain.from_iterable(map(self._mask_batch, batches))

    def _mask_batch(self, batch: list[ev.Event]) -> Iterable[ev.Event]:
        if not self._may_change(batch):
            return batch
        return chain.from_iterable(
            self._mask_step(step) if self._may_change(step) else step
            for step in _whole_steps(batch, 1)
        )

    def _may_change(self, events: list[ev.Event]) -> bool:
        """Return False if masking would leave these events as they are."""
        deltas = [event for event in events if type(event) is ev.ModelDelta]
        others = [event for event in events if type(event) not in _NOT_WHOLE]
        if values_in(list(filter(may_name_blobs, others)), ATTACHMENTS):
            return True
        printing = (event for event in others if type(event) in _PRINTING)
        streams = (*_streams(deltas).values(), chain.from_iterable(map(self._printed, printing)))
        try:  # MessagePack holds each string exactly as it is, with no escapes.
            texts = _packed([self._searched_whole(others), *map("".join, streams)])
        except OverflowError:  # It cannot hold every number that JSON can.
            return True
        return any(finder.candidates(texts) for finder in self._finders)

    def _searched_whole(self, events: list[ev.Event]) -> list[ev.Event]:
        return events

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
        before = self.count
        rest = {channel: iter(self._joined(each)) for channel, each in _streams(deltas).items()}
        if self.count == before:
            return deltas
        return [_refilled(delta, rest) for delta in deltas]

    def _joined(self, pieces: list[str]) -> list[str]:
        whole = self._text("".join(pieces))
        cuts = pairwise(accumulate(map(len, pieces), initial=0))
        return [whole[start:stop] for start, stop in cuts]

    def _whole(self, event: ev.Event) -> Any:
        if not (self._searched_whole([event]) and self._may_change([event])):
            return event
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
            is_kept = self._blobs.get(value.blob) is not None and not self.secrets.spans(text)
            self.count += not is_kept
            return changed if is_kept else replace(changed, blob=self._put(""))
        # A torn line may hold a secret split into pieces. No code reads it, so mask all of it.
        if field == "torn" and self.holds_in_torn(text):
            self.count += 1
            return replace(changed, blob=self._put(masked(text, [(0, len(text))])))
        return replace(changed, blob=self._put(self._text(text, is_name=True)))

    def holds_in_torn(self, line: str) -> bool:
        texts = line, line.replace('","', "")
        return any(finder.spans(text) for finder in self._finders for text in texts)

    def _text(self, text: str, *, is_name: bool = False) -> str:
        if not text:
            return text
        finders = (self.secrets,) if is_name else self._finders
        spans = merged(span for finder in finders for span in finder.spans(text))
        self.count += len(spans)
        return masked(text, spans) if spans else text

    def _stored(self, digest: str) -> str:
        content = self._blobs.get(digest)
        return as_text(_GONE if content is None else content)

    def _put(self, text: str) -> str:
        return self._blobs.put(as_bytes(text))


class StreamMasker(Masker):
    """Masks only the text that may be split into pieces: replies, output and torn lines."""

    def _searched_whole(self, events: list[ev.Event]) -> list[ev.Event]:
        return [event for event in events if type(event) is ev.SessionResumed]


def _whole_steps(events: Iterable[ev.Event], at_least: int) -> Iterator[list[ev.Event]]:
    """Split events into lists, at places that no streamed text continues across."""
    held: list[ev.Event] = []
    for event in events:
        held.append(event)
        if len(held) >= at_least and isinstance(event, _ENDS_A_STREAM):
            yield held
            held = []
    yield held


def _streams(deltas: Iterable[ev.ModelDelta]) -> dict[object, list[str]]:
    streams: dict[object, list[str]] = defaultdict(list)
    for delta in deltas:
        for channel, pieces in _channels(delta):
            streams[channel] += pieces
    return streams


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

"""Find and mask secrets in text. All masking goes through `Secrets`.

There are two kinds of mask. `Secrets.mask` writes a label, such as `[masked OPENAI_API_KEY]`, and
is fast enough for every event. `Secrets.redact` searches harder and keeps the text's length, so it
is used to rewrite what is already stored.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from refold.events.lazy_regex import lazy_regex
from refold.events.secrets.redaction import MASK_OPENING, Span, Unescaped, masked

if TYPE_CHECKING:
    from refold.events.secrets.credentials import Credential

# Shorter keys are placeholders for local servers ("none", "ollama"), and also ordinary words.
SHORTEST_KEY = 8
_STARRED = lazy_regex(rf"{re.escape(MASK_OPENING)}\*+\]?")


class Secrets:
    """A set of secret values, each with a label.

    A session's log and tools share one instance, so a value that is added is masked everywhere
    from then on.
    """

    def __init__(self, labels: Mapping[str, str] = {}) -> None:
        self.longest = 0  # The length of the longest value, including those not read yet.
        self._masks: dict[str, str] = {}  # By each spelling of a value, the longest first.
        self._unread: list[tuple[Collection[str], Callable[[], None]]] = []
        self._base: Secrets | None = None  # Set only by `with_patterns`.
        # The sources of the wider masks: `with_patterns`, and `OutputMasker` in output.py.
        self.find_credentials: Callable[[], Iterable[Credential]] = tuple
        self.read_test_files: Callable[[], Iterable[str]] = tuple
        for value, label in labels.items():
            self.add(label, [value])

    @classmethod
    def exactly(cls, values: Iterable[str]) -> "Secrets":
        """Return a set of just these values, however short they are."""
        secrets = cls()
        secrets.add("secret", values, shortest=1)
        return secrets

    def with_patterns(self, workspace: Path | None = None, more: Iterable[str] = ()) -> "Secrets":
        """Return a wider set that also finds anything in a known token format.

        It includes this set, `more`, the user's other credentials, and the values in the
        workspace's .env files that look secret.
        """
        from refold.events.secrets.patterns import in_env_files

        others = (each.value for each in self.find_credentials() if not each.is_word)
        wider = self.exactly([*more, *others, *(in_env_files(workspace) if workspace else ())])
        wider._base = self
        return wider

    def add(
        self, label: str, values: Iterable[str], *, shortest: int = SHORTEST_KEY, after: str = ""
    ) -> None:
        """Add values, each also as JSON would escape it. With `after`, only after that text."""
        masks = self._masks | {
            after + spelling: f"{after}{MASK_OPENING}{label}]"
            for value in values
            if len(value) >= shortest
            for spelling in (value, json.dumps(value)[1:-1])
        }
        # One value may contain another, so the longest is replaced first.
        self._masks = dict(sorted(masks.items(), key=lambda item: -len(item[0])))
        self.longest = max([self.longest, *map(len, masks)])

    def expect(self, openings: Collection[str], longest: int, read: Callable[[], None]) -> None:
        """Register values that are costly to read, such as those in a keyring.

        `read` must add them. It is called when a text first contains one of their `openings`.
        """
        self._unread.append((openings, read))
        self.longest = max(self.longest, longest)

    def __iter__(self) -> Iterator[str]:
        """Yield the known values, and the openings of those that are not read yet."""
        yield from self._base or ()
        yield from self._masks
        for openings, _ in self._unread:
            yield from openings

    def mask(self, text: str) -> str:
        """Replace each known value with its label, and redact what the patterns find."""
        if self._base:
            return self.redact(self._base.mask(text))
        for value, mask in self._masks_for(text).items():
            text = text.replace(value, mask)
        return text

    def redact(self, text: str) -> str:
        """Replace everything that `spans` finds with a mask of the same length."""
        return masked(text, self.spans(text))

    def spans(self, text: str) -> list[Span]:
        """Return where the secrets are, also behind backslash escapes. Spans may overlap."""
        plain, values = Unescaped(text), {*self._masks_for(text)}
        values.update([Unescaped(value).text for value in values if "\\" in value])
        found = list(_occurrences(values, text))
        if plain.text != text:
            found += plain.in_original(_occurrences(values, plain.text))
        if self._base:
            from refold.events.secrets.patterns import spans

            found += plain.in_original(spans(plain.text))
        return found

    def occur_in(self, text: str) -> bool:
        """Return whether `spans` finds anything. This is several times faster on a long text."""
        values = self._masks_for(text)
        if any(value in text for value in values):
            return True
        if not self._base and "\\u" not in text:
            # Every other escape either stands for white space, or only adds backslashes.
            bare = text.replace("\\", "")
            words = (re.split(r"[\n\r\t\\]", Unescaped(value).text) for value in values)
            if not any(max(each, key=len) in bare for each in words):
                return False
        return bool(self.spans(text))

    def mask_in(self, text: str) -> str | None:
        """Return a mask that the text contains, of either kind, or None if it has none."""
        if starred := _STARRED.search(text):
            return starred[0]
        labels = (mask[mask.index(MASK_OPENING) :] for mask in self._masks.values())
        return next((label for label in labels if label in text), None)

    def open_ended(self, text: str) -> int:
        """Return how many of the text's last characters could be the start of a known value."""
        longest = 0
        for value in self:
            start = max(0, len(text) - len(value))
            while (start := text.find(value[:1], start)) >= 0:
                if value.startswith(text[start:]):
                    longest = max(longest, len(text) - start)
                    break
                start += 1
        return longest

    def _masks_for(self, text: str) -> Mapping[str, str]:
        for openings, read in list(self._unread):
            if any(opening in text for opening in openings):
                self._unread.remove((openings, read))
                read()
        return {**self._base._masks_for(text), **self._masks} if self._base else self._masks


def _occurrences(values: Iterable[str], text: str) -> Iterator[Span]:
    for value in values:
        start = text.find(value)
        while start >= 0:
            yield start, start + len(value)
            start = text.find(value, start + len(value))


class MaskedStream:
    """Masks a reply that arrives in pieces, even if a known value is split between two of them."""

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._held: list[str] = []

    def add(self, piece: str) -> None:
        self._held.append(piece)

    def take(self, *, last: bool = False) -> tuple[str, ...]:
        """Return the pieces that are safe to log. Their boundaries stay, unless they held a key."""
        pieces, self._held = self._held, []
        whole = "".join(pieces)
        if (safe := self._secrets.mask(whole)) != whole:
            pieces = safe.splitlines(keepends=True)
        doubtful = 0 if last else self._secrets.open_ended(safe)
        while doubtful > 0:
            self._held.insert(0, pieces.pop())
            doubtful -= len(self._held[0])
        return tuple(pieces)

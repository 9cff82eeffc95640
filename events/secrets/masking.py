"""Find and mask secrets in text. All masking goes through `Secrets`.

There are two kinds of mask. `Secrets.mask` writes a label, such as `[masked OPENAI_API_KEY]`, and
is fast enough for every event. `Secrets.redact` searches harder and keeps the text's length, so it
is used to rewrite what is already stored.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Set
from pathlib import Path
from typing import TYPE_CHECKING

from refold.events.lazy_regex import lazy_regex
from refold.events.secrets.redaction import MASK_OPENING, Span, Unescaped, as_text, masked

if TYPE_CHECKING:
    from refold.events.secrets.credentials import Credential
    from refold.events.secrets.prefilter import Prefilter

# Shorter keys are placeholders for local servers ("none", "ollama"), and also ordinary words.
SHORTEST_KEY = 8
_APOSTROPHES = "'", "'\\''", "'\"'\"'"  # Alone, and as a shell needs one inside single quotes.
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
        self._additions = 0  # Counts the changes to this set, which outdate `_search`.
        self._search: tuple[int, set[str], Prefilter] | None = None
        # The sources of the wider masks: `with_patterns`, and `OutputMasker` in output.py.
        self.find_credentials: Callable[..., Iterable[Credential]] = lambda *texts: ()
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
        """Add values, also as a shell or JSON would quote them. With `after`, only after that."""
        masks = self._masks | {
            after + spelling: f"{after}{MASK_OPENING}{label}]"
            for value in values
            if len(value) >= shortest
            for quoted in dict.fromkeys(value.replace("'", each) for each in _APOSTROPHES)
            for spelling in (quoted, json.dumps(quoted)[1:-1])
        }
        # One value may contain another, so the longest is replaced first.
        self._masks = dict(sorted(masks.items(), key=lambda item: -len(item[0])))
        self.longest = max([self.longest, *map(len, masks)])
        self._additions += 1

    def expect(self, openings: Collection[str], longest: int, read: Callable[[], None]) -> None:
        """Register values that are costly to read, such as those in a keyring.

        `read` must add them. It is called when a text first contains one of their `openings`.
        """
        self._unread.append((openings, read))
        self.longest = max(self.longest, longest)
        self._additions += 1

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
        if not (candidates := self.candidates(text)):
            return []
        version = self._version
        self._masks_for(text)
        if self._version != version:  # The text has caused more values to be read.
            candidates = self.candidates(text)
        plain, values = Unescaped(text), self._prepared()[0] & candidates
        found = list(_occurrences(values, text))
        if plain.text != text:
            found += plain.in_original(_occurrences(values, plain.text))
        if self._base:
            from refold.events.secrets.patterns import spans

            found += plain.in_original(spans(plain.text, candidates))
        return found

    def candidates(self, text: str | bytes) -> Set[str]:
        """Quickly return what `spans` might find. With nothing, no part of the text is secret."""
        return self._prepared()[1].candidates(text)

    def occur_in(self, content: bytes) -> bool:
        """Return whether `spans` finds anything in these bytes."""
        if not (candidates := self.candidates(content)):
            return False
        text = as_text(content)
        return any(v in text for v in self._prepared()[0] & candidates) or bool(self.spans(text))

    def found_among(self, texts: Collection[str]) -> set[str]:
        """Return the texts in which `spans` finds anything. All are ruled out at once."""
        return set(filter(self.spans, texts)) if self.candidates("\n".join(texts)) else set()

    @property
    def _version(self) -> int:
        return self._additions + (self._base._version if self._base else 0)

    def _prepared(self) -> tuple[set[str], "Prefilter"]:
        """Return the spellings of the known values, and a prefilter for all that is sought."""
        if not self._search or self._search[0] != self._version:
            from refold.events.secrets.patterns import SIGNS
            from refold.events.secrets.prefilter import Prefilter

            values = {*self._masks_for("")}
            values.update([Unescaped(value).text for value in values if "\\" in value])
            prefilter = Prefilter((*values, *self, *(SIGNS if self._base else ())))
            self._search = self._version, values, prefilter
        return self._search[1:]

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

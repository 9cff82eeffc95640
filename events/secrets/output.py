"""Mask the user's credentials in text that comes from outside: output, files and pages.

Provider keys are masked in every event. These wider masks are applied only to such text, so they
never change a path, a digest or a call of the model's.
"""

from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import takewhile
from operator import eq

from refold.events.secrets import patterns
from refold.events.secrets.credentials import in_setting
from refold.events.secrets.masking import Secrets
from refold.events.secrets.redaction import MASK_OPENING, Unescaped, merged

TOKEN_MASK = f"{MASK_OPENING}credential]"
_SEPARATORS = ("=", '="', "='", " = ", ' = "', ": ", ': "', '": "', "': '", ">")


class OutputMasker:
    """Masks provider keys, the user's other credentials, and anything in a known token format.

    `written` returns the prompts and calls of the conversation. A token in those, or in the
    project's tests, is test data that the model must be able to read and edit. `calls` returns the
    arguments of the calls that are being run.
    """

    def __init__(
        self,
        secrets: Secrets,
        written: Callable[[], Iterable[str]] = tuple,
        calls: Callable[[], Iterable[str]] = tuple,
    ) -> None:
        self.secrets, self._written, self._calls = secrets, written, calls
        self._credentials = Secrets()
        self._judged: set[object] = set()
        self._written_tokens: set[str] | None = None
        self.refresh()

    @property
    def longest(self) -> int:
        """How much text next to a cut must be dropped, since it may be part of a secret."""
        return max(self.secrets.longest, self._credentials.longest, patterns.USUAL_LENGTH)

    @property
    def known_values(self) -> list[str]:
        return [*self.secrets, *self._credentials]

    def refresh(self, output: str = "") -> None:
        """Look for new credentials and new test data. Call this before masking new output."""
        self._written_tokens = None
        for credential in self.secrets.find_credentials(output, *self._calls()):
            if credential in self._judged:
                continue
            self._judged.add(credential)
            name, value, user = credential
            if credential.is_word or (not patterns.is_random(value) and self._is_public(value)):
                for before in [f"//{user}"] if user else [name + each for each in _SEPARATORS]:
                    self._credentials.add(name, [value], shortest=1, after=before)
            else:
                self._credentials.add(name, [value], shortest=1)

    def mask(self, text: str) -> str:
        text = self.mask_known(text)
        if not (spans := self._tokens(text)):
            return text
        pieces: list[str] = []
        done = 0
        for start, stop in spans:
            pieces += text[done:start], TOKEN_MASK
            done = stop
        return "".join((*pieces, text[done:]))

    def mask_known(self, text: str) -> str:
        """Mask only the user's own keys and credentials, as is right for a prompt."""
        return self._credentials.mask(self.secrets.mask(text))

    def mask_variable(self, name: str, line: str) -> str:
        """Mask `NAME=value`. A secret's name is enough, unless the model wrote the value."""
        for found in in_setting(name, line.partition("=")[2]):
            if not (found.is_word or any(found.value in text for text in self._written())):
                self._credentials.add(name, [found.value], shortest=1)
        return self.mask(line)

    def mask_in(self, text: str) -> str | None:
        """Return a mask that the text contains, or None if it has none."""
        if MASK_OPENING not in text:
            return None
        known = self.secrets.mask_in(text) or self._credentials.mask_in(text)
        return known or (TOKEN_MASK if TOKEN_MASK in text else None)

    def unfinished(self, text: str) -> int:
        """Return how many of the text's last characters could be the start of a secret."""
        kept = len(text) - patterns.unfinished(text)
        # A token may start in the middle of a known value.
        for known in (self.secrets, self._credentials):
            kept = min(kept, *(end - known.open_ended(text[:end]) for end in (len(text), kept)))
        return len(text) - kept

    def _tokens(self, text: str) -> list[tuple[int, int]]:
        if not patterns.may_have_tokens(text):
            return []
        plain = Unescaped(text)
        found = patterns.real_tokens(plain.text)
        return merged(plain.in_original(span for span, token in found if not self._is_data(token)))

    def _is_data(self, token: str) -> bool:
        if self._written_tokens is None:
            self._written_tokens = _tokens_in(self._written())
        return token in self._written_tokens or token in self._test_tokens

    def _is_public(self, value: str) -> bool:
        return any(value in text for text in (*self._written(), *self._test_texts))

    @cached_property
    def _test_texts(self) -> list[str]:
        return list(self.secrets.read_test_files())

    @cached_property
    def _test_tokens(self) -> set[str]:
        return _tokens_in(self._test_texts)


def _tokens_in(texts: Iterable[str]) -> set[str]:
    plain = (Unescaped(text).text for text in texts if patterns.may_have_tokens(text))
    return {token for text in plain for _, token in patterns.real_tokens(text)}


class MaskedOutput:
    """Masks output that arrives in pieces, even if a secret is split between two of them."""

    def __init__(self, masker: OutputMasker) -> None:
        self._masker = masker
        self._held: list[str] = []
        self._before = ""  # The end of the line that was last returned. It may have a label.

    def add(self, piece: str) -> None:
        self._held.append(piece)

    def take(self, *, last: bool = False) -> str:
        """Return the text that is safe to log, and keep what may be the start of a secret."""
        if not (text := "".join(self._held)):
            return ""
        self._masker.refresh(text)  # The command may have just saved a token.
        before, text = self._before, self._masker.mask_known(text)
        cut = max(0, len(text) - (0 if last else self._masker.unfinished(before + text)))
        self._held = [text[cut:]]
        masked = self._masker.mask(before + text[:cut])
        self._before = masked[-patterns.USUAL_LENGTH :].rpartition("\n")[2]
        # A mask may have replaced the first letters of a token, which were returned already.
        return masked[sum(takewhile(bool, map(eq, before, masked))) :]

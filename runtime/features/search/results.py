"""The results of `search` and `graph`, and their text for the user and the model."""

from collections.abc import Iterator

from msgspec import Struct

Line = tuple[str, str | None]  # With its style.

BY_NAME = "Matched by name alone: namesakes are listed too, and uses through an alias are not."


class Hit(Struct, frozen=True):
    path: str
    start: int
    end: int
    kind: str  # function, class or text.
    name: str
    excerpt: tuple[tuple[int, str], ...]  # Its most relevant lines, each with its number.


class Results(Struct, frozen=True):
    hits: tuple[Hit, ...]
    embeddings: bool = False  # Whether embeddings were used in the ranking.
    note: str = ""  # Why they were not used, if they are configured.

    def lines(self) -> Iterator[Line]:
        for hit in self.hits:
            yield f"{hit.path}:{hit.start}-{hit.end}  {hit.name}".rstrip(), "cyan"
            yield from ((f"{number:>6}  {line}", None) for number, line in hit.excerpt)
        if not self.hits:
            yield "Nothing was found. Ignored, hidden and secret files are left out.", None
        if self.note:
            yield self.note, "yellow"


class Place(Struct, frozen=True):
    path: str
    line: int
    name: str  # What is defined there, the caller or the subclass. Empty at a file's top level.


class Graph(Struct, frozen=True):
    name: str
    definitions: tuple[Place, ...]
    callers: tuple[Place, ...]
    subclasses: tuple[Place, ...]
    left_out: int = 0  # How many places the limit removed.

    def lines(self) -> Iterator[Line]:
        for title, places in (
            ("Definitions", self.definitions),
            ("Callers", self.callers),
            ("Subclasses", self.subclasses),
        ):
            yield (title, "bold") if places else (f"{title}: none", "dim")
            yield from ((f"  {at.path}:{at.line}  {at.name}".rstrip(), None) for at in places)
        if self.left_out:
            yield (
                f"{self.left_out:,} more are left out. `refold graph --limit N` shows more.",
                "dim",
            )
        yield BY_NAME, "dim"

"""An immutable list that grows in constant time, so that old states cost nothing to keep."""

from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class Chain(Generic[T]):
    __slots__ = ("_length", "before", "last")

    before: "Chain[T]"  # An empty chain has neither of these two attributes.
    last: T

    def __init__(self) -> None:
        self._length = 0

    def then(self, item: T) -> "Chain[T]":
        longer: Chain[T] = Chain()
        longer.before, longer.last, longer._length = self, item, self._length + 1
        return longer

    def extended(self, items: Iterable[T]) -> "Chain[T]":
        chain = self
        for item in items:
            chain = chain.then(item)
        return chain

    def since(self, start: "Chain[T]") -> list[T] | None:
        """Return the items added since `start`, or None if this chain did not grow from it."""
        added, chain = [], self
        while len(chain) > len(start):
            added.append(chain.last)
            chain = chain.before
        return added[::-1] if chain is start or not start else None

    def shared_with(self, other: "Chain[T]") -> "Chain[T]":
        """Return the longest chain that both chains start with."""
        chain = self
        while chain and other and chain is not other:
            if len(chain) < len(other):
                chain, other = other, chain
            chain = chain.before
        return chain if chain is other else Chain()

    def __len__(self) -> int:
        return self._length

    def __reversed__(self) -> Iterator[T]:
        chain = self
        while chain._length:
            yield chain.last
            chain = chain.before

    def __iter__(self) -> Iterator[T]:
        return reversed(list(reversed(self)))

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Chain) and list(self) == list(other))

    def __hash__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"Chain({list(self)})"

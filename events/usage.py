"""What requests were billed, within one session and over all of them."""

import mmap
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date
from pathlib import Path

from msgspec import Struct

from refold.events import lines
from refold.events import types as ev
from refold.events.state import Spent
from refold.events.values import Model, Usage

# Quotes inside a JSON string are escaped, so logged text can never match this.
_RELEVANT = re.compile(
    rb'\{"type":"(?:model_(?:replied|failed|switched)|session_(?:started|resumed)'
    rb'|forked|imported|salvaged)".*'
)
_LAST_SECOND = 2**33  # Keeps a damaged time within the calendar.


class Bill(Struct, frozen=True):
    seq: int
    ts: int
    workspace: str
    model: Model
    usage: Usage
    cost: float | None

    @property
    def at_s(self) -> int:
        return self.ts // 1000 % _LAST_SECOND

    @property
    def day(self) -> date:
        return date.fromtimestamp(self.at_s)


class CacheUse(Struct, frozen=True):
    latest: float | None  # The share of input tokens that the cache held; None before any.
    overall: float | None
    saved: float | None  # US dollars; None if a price is unknown.


class Ledger:
    """Is shown one log's events, in order, and keeps its bills."""

    def __init__(self) -> None:
        self.session = ""
        self.bills: list[Bill] = []
        self.inherited = 0  # The first so many were copied from another log.
        self.since_fork: list[Bill] = []  # Those that `State.spent` adds up.
        self._workspace = ""
        self._model: Model | None = None

    def __call__(self, event: ev.Event) -> None:
        match event:
            case ev.ModelFailed() if event.usage == Usage() and not event.cost:
                pass
            case ev.ModelReplied() | ev.ModelFailed() if self._model:
                place = event.seq, event.ts, self._workspace
                self.bills.append(bill := Bill(*place, self._model, event.usage, event.cost))
                self.since_fork.append(bill)
            case ev.TaskStepped() if self._model:  # Among all logs, the subagent's own counts.
                place = event.seq, event.ts, self._workspace
                self.since_fork.append(Bill(*place, self._model, event.usage, event.cost))
            case ev.SessionStarted():
                self.session, self._model = event.session, event.model
            case ev.ModelSwitched():
                self._model = event.model
            case ev.Forked() | ev.Imported() | ev.Salvaged():
                self.session, self.inherited = event.session, len(self.bills)
                if isinstance(event, ev.Forked):
                    self.since_fork = []
        self._workspace = getattr(event, "workspace", self._workspace)


def billed(logs: Iterable[Path]) -> list[Bill]:
    """Each request once, however many logs hold a copy, and for as long as any log does."""
    ledgers = [_ledger(path) for path in logs]
    own = {
        (ledger.session, bill.seq, bill.ts): bill
        for ledger in ledgers
        for bill in ledger.bills[ledger.inherited :]
    }
    bills = list(own.values())
    # A copy keeps its time, to the millisecond, and its counts. It may not keep its session's id.
    counted = Counter((bill.ts, bill.usage) for bill in bills)
    for ledger in ledgers:
        here: Counter[tuple[int, Usage]] = Counter()
        for bill in ledger.bills[: ledger.inherited]:
            here[mark := (bill.ts, bill.usage)] += 1
            if here[mark] > counted[mark]:
                counted[mark] += 1
                bills.append(bill)
    return bills


def _ledger(path: Path) -> Ledger:
    ledger = Ledger()
    for event in filter(None, map(lines.decode, _relevant_lines(path))):
        ledger(event)
    return ledger


def _relevant_lines(path: Path) -> Iterator[bytes]:
    """Searched for, not folded: that is quick, and a damaged log's requests still count."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as log:
            yield from _RELEVANT.findall(log)
    except (FileNotFoundError, ValueError):  # Just deleted, or empty.
        return


def total(bills: Sequence[Bill]) -> Spent:
    """Its `steps` are the requests."""
    return Spent(
        steps=len(bills),
        usage=sum((bill.usage for bill in bills), Usage()),
        cost=round(sum(bill.cost or 0.0 for bill in bills), 10),
        unpriced=sum(bill.cost is None for bill in bills),
    )


GROUPINGS: dict[str, Callable[[Bill], str]] = {
    "day": lambda bill: bill.day.isoformat(),
    "project": lambda bill: bill.workspace,
    "model": lambda bill: bill.model.name,
}


def totals_by(grouping: str, bills: Iterable[Bill]) -> dict[str, Spent]:
    groups = defaultdict(list)
    for bill in bills:
        groups[GROUPINGS[grouping](bill)].append(bill)
    return {name: total(groups[name]) for name in sorted(groups)}


def hit_rate(usage: Usage) -> float | None:
    return usage.cache_read / usage.input if usage.input else None

"""Adds up the tokens and cost of requests, in one session or in many."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from datetime import date
from itertools import chain
from pathlib import Path
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.history import estimate_tokens
from refold.events.log.reader import events_from_last, events_of_type
from refold.events.state import Spent
from refold.events.store import charges
from refold.events.values import Model, Usage

_RELEVANT = (
    "model_(?:replied|failed|switched)|session_(?:started|resumed)|task_(?:started|stepped)"
    "|forked|imported|salvaged|service_charged"
)
# Any of these shows that a request was answered, was already counted, or is only a copy.
_AFTER_A_REQUEST = (
    *(ev.ModelReplied, ev.ModelFailed, ev.TurnEnded, ev.SessionResumed),
    *(ev.Forked, ev.Imported, ev.Salvaged),
)
_LAST_SECOND = 2**33  # Keeps a damaged time within the calendar.


class Charge(Protocol):
    @property
    def usage(self) -> Usage: ...
    @property
    def cost(self) -> float | None: ...


class Bill(Struct, frozen=True):
    """The tokens and cost of one request."""

    seq: int
    ts: int
    session: str  # The session that sent the request, even in a copy of its log.
    workspace: str  # The project, also if the work was done in a temporary copy of it.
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
    # The cached share of the latest request's input tokens, or None before any request.
    latest: float | None
    overall: float | None
    saved: float | None  # US dollars; None if a price is unknown.


class Ledger:
    """Takes one log's events in order, and collects a bill for each request."""

    def __init__(self) -> None:
        self.session = ""
        self.bills: list[Bill] = []
        self.inherited = 0  # How many of the first bills were copied from another log.
        self.since_fork: list[Bill] = []  # The bills that `State.spent` adds up.
        self.for_subagents: list[Bill] = []  # These have the subagent's own session and seq.
        self.subagents: dict[str, str] = {}  # The project of each subagent, by session.
        self._tasks: dict[str, str] = {}
        self._projects: dict[str, str] = {}  # The project of each temporary copy.
        self._workspace = ""
        self._model: Model | None = None

    def __call__(self, event: ev.Event) -> None:
        match event:
            case ev.ModelFailed() | ev.TaskStepped(failed=True) if (
                event.usage == Usage() and not event.cost
            ):
                return  # It failed before anything was used.
            case ev.ModelReplied() | ev.ModelFailed() if self._model:
                place = event.seq, event.ts, self.session, self._workspace
                bill = Bill(*place, self._model, event.usage, event.cost)
                self.bills.append(bill)
                self.since_fork.append(bill)
            case ev.ServiceCharged():
                place = event.seq, event.ts, self.session, self._workspace
                bill = Bill(*place, _as_model(event.service), Usage(), event.cost)
                self.bills.append(bill)
                self.since_fork.append(bill)
            case ev.TaskStarted():
                self._tasks[event.task] = event.session
                self.subagents[event.session] = self._workspace
            case ev.TaskStepped() if self._model:
                place = event.at, event.ts, self._tasks.get(event.task, ""), self._workspace
                bill = Bill(*place, self._model, event.usage, event.cost)
                self.for_subagents.append(bill)
                self.since_fork.append(bill)
            case ev.SessionStarted():
                self.session, self._model = event.session, event.model
            case ev.ModelSwitched():
                self._model = event.model
            case ev.Forked() | ev.Imported() | ev.Salvaged():
                self.session, self.inherited = event.session, len(self.bills)
                if isinstance(event, ev.Forked):
                    self.since_fork = []
        if workspace := getattr(event, "workspace", ""):
            if project := getattr(event, "project", ""):
                self._projects[workspace] = project
            self._workspace = self._projects.get(workspace, workspace)


def billed(logs: Iterable[Path]) -> list[Bill]:
    """Return one bill for each request, even if several logs hold a copy of it."""
    ledgers = [_ledger(path) for path in logs]
    own = {
        (ledger.session, bill.seq, bill.ts): bill
        for ledger in ledgers
        for bill in ledger.bills[ledger.inherited :]
    }
    bills = list(own.values())
    # A copied request may lose its session id, so match it by its timestamp and token counts.
    counted = Counter((bill.ts, bill.usage) for bill in bills)
    for ledger in ledgers:
        here: Counter[tuple[int, Usage]] = Counter()
        for bill in ledger.bills[: ledger.inherited]:
            mark = bill.ts, bill.usage
            here[mark] += 1
            if here[mark] > counted[mark]:
                counted[mark] += 1
                bills.append(bill)
    # The parent's log also has a subagent's requests. They count if the subagent's log is gone.
    projects = {name: place for ledger in ledgers for name, place in ledger.subagents.items()}
    rest = {(bill.session, bill.seq): bill for ledger in ledgers for bill in ledger.for_subagents}
    for index, bill in enumerate(bills):
        if bill.session in projects:
            rest.pop((bill.session, bill.seq), None)
            bills[index] = replace(bill, workspace=projects[bill.session])
    return [*bills, *(bill for bill in rest.values() if bill.session)]


def _ledger(path: Path) -> Ledger:
    ledger = Ledger()
    for event in events_of_type(path, _RELEVANT):
        ledger(event)
    if lost := unanswered_request(path):
        ledger(lost)
    return ledger


def unanswered_request(path: Path) -> ev.ModelFailed | None:
    """Estimate the log's last request if nothing ended it, as when refold was killed during it."""
    events = events_from_last(path, "model_requested")
    request, later = events[0] if events else None, events[1:]
    if not (isinstance(request, ev.ModelRequested) and (estimate := request.estimate)):
        return None
    if any(isinstance(event, _AFTER_A_REQUEST) for event in later):
        return None
    deltas = (event for event in later if isinstance(event, ev.ModelDelta))
    streamed = "".join(
        chain.from_iterable(chain(d.text, d.reasoning, *d.calls.values()) for d in deltas)
    )
    output = estimate_tokens(streamed) if streamed else 0
    cost = estimate.input_cost
    return ev.ModelFailed(
        seq=request.seq,
        ts=request.ts,
        kind="interrupted",
        message="refold stopped during this request",
        retryable=False,
        usage=Usage(estimate.input, estimate.cache_read, output=output),
        cost=None if cost is None else round(cost + output * estimate.output_price / 1e6, 10),
        estimated=True,
    )


def outside_sessions(home_folder: Path) -> list[Bill]:
    """Return the bills for the paid requests that no session made."""
    return [
        Bill(0, each.ts, "", each.workspace, _as_model(each.service), Usage(), each.cost)
        for each in charges.recorded(home_folder)
    ]


def _as_model(service: str) -> Model:
    """Return a stand-in model, so that a service can be listed among the models."""
    provider, _, name = service.partition("/")
    return Model(
        provider=provider, id=name, wire="chat", base_url="", effort="off", window=0, max_output=0
    )


def total(bills: Sequence[Charge]) -> Spent:
    """Sum the bills. In the result, `steps` is the number of requests."""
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

"""Decide whether and when a failed request is tried again. This is pure."""

from refold.events.state import TurnState
from refold.runtime.loop import compaction

MAX_ATTEMPTS = 5
MAX_RATE_LIMITED_ATTEMPTS = 12
FIRST_BACKOFF_S = 0.5
LONGEST_BACKOFF_S = 60
# If a provider asks for a longer wait than these, the turn ends and the user can continue later.
LONGEST_WAIT_S = 120
LONGEST_RATE_LIMIT_S = 3600


def attempts_allowed(turn: TurnState) -> int:
    """Return how many attempts a request gets. Rate limits have an allowance of their own."""
    others = len(turn.failures) - _similar_failures(turn)
    if turn.failures and turn.failures[-1].kind == "rate_limit":
        return MAX_RATE_LIMITED_ATTEMPTS + others
    return (compaction.MAX_SUMMARY_ATTEMPTS if turn.compaction else MAX_ATTEMPTS) + others


def _similar_failures(turn: TurnState) -> int:
    """Count the rate limits if the latest failure is one, and otherwise the other failures."""
    limited = [failure.kind == "rate_limit" for failure in turn.failures]
    return limited.count(limited[-1]) if limited else 0


def retry_wait_s(turn: TurnState) -> float | None:
    """Return how long to wait before the next request, or None if it must not be retried."""
    if not turn.failures:
        return 0.0
    failure = turn.failures[-1]
    if len(turn.failures) >= attempts_allowed(turn):
        return None
    if failure.kind == "overflow":
        # The next request is smaller: it has a shorter history, or asks for less output.
        first_news = failure.window and len(turn.failures) == 1 and not turn.compactions
        return 0.0 if turn.compaction or first_news else None
    if not failure.retryable:
        return None
    if failure.retry_after_s is not None:
        longest_s = LONGEST_RATE_LIMIT_S if failure.kind == "rate_limit" else LONGEST_WAIT_S
        return failure.retry_after_s if failure.retry_after_s <= longest_s else None
    jitter = 0.75 + failure.ts % 251 / 1000  # From the log, so that a replay waits the same.
    return min(FIRST_BACKOFF_S * 3.0 ** (_similar_failures(turn) - 1), LONGEST_BACKOFF_S) * jitter

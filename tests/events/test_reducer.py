"""Tables of logs, each with the state that `reduce` must give or the event that it must refuse."""

import pytest
from msgspec.structs import replace

from refold.events import FORMAT
from refold.events import types as ev
from refold.events.errors import IllegalEvent
from refold.events.reducer import reduce
from support.sample_events import (
    ANSWER,
    ENDED,
    MODEL,
    PROMPT,
    RESUMED,
    START,
    TURN,
    calls,
    failure,
    finished,
    fold,
    started,
    step,
)

GRANT = ev.ApprovalDecided(call_id="", decision="allowed", by="user", asked="", granted=("r",))
FORK = ev.Forked(session="fork", parent="s", parent_head="", workspace="/project")
IMPORT = ev.Imported(
    session="new", workspace="/project", origin="refold", source_session="s", source_sha256=""
)
CHANGE = ev.Checkpoint(cause="observed", call_id="a")
WRITING_TURN = [PROMPT, calls("a"), started("a"), CHANGE, finished("a"), ANSWER, ENDED]
JOB = [PROMPT, calls("a"), started("a"), ev.JobStarted(call_id="a", job=1), finished("a")]


def table(rows):
    return pytest.mark.parametrize(("events", "expected"), rows.values(), ids=rows)


def move(kind, to, scope="both"):
    fields = {"move": kind, "to": to, "scope": scope}
    return [ev.RollbackStarted(**fields), ev.RolledBack(**fields)]


def compaction(*keep):
    start = ev.CompactionStarted(trigger="manual", window=1000, keep=keep, instruction="")
    return [start, ANSWER, ev.Compacted(summary="Summary."), ENDED]


@table(
    {
        "a turn": (TURN, [2, 3]),
        "a reply whose call has no result": ([PROMPT, calls("a"), started("a")], [2]),
        "a reply with all its results": ([PROMPT, *step("a")], [2, 3]),
        "a partial reply": ([PROMPT, ev.ModelDelta(text=("Do",)), failure()], [2]),
        "queued input": ([PROMPT, ev.InputQueued(text="Wait.")], [2]),
        "an excluded answer": ([*TURN, ev.Excluded(target=3)], [2]),
        "a restored answer": (
            [*TURN, ev.Excluded(target=3), ev.Excluded(target=3, restored=True)],
            [2, 3],
        ),
        "a compaction": ([*TURN, *TURN, *compaction(5, 6)], [10, 5, 6]),
        "an undone compaction": ([*TURN, *compaction(), *move("undo", 4)], [2, 3]),
        "an undo": ([*TURN, *TURN, *move("undo", 4)], [2, 3]),
        "a redo": ([*TURN, *TURN, *move("undo", 4), *move("redo", 7)], [2, 3, 5, 6]),
        "a new branch": ([*TURN, *move("undo", 1), *TURN], [7, 8]),
        "an unfinished rollback": ([*TURN, move("undo", 1)[0]], [2, 3]),
    }
)
def test_which_events_the_model_sees(events, expected):
    assert [item.seq for item in fold(events).conversation.context] == expected


@pytest.mark.parametrize(
    ("scope", "prompts", "changes"), [("both", 0, 0), ("files", 1, 0), ("conversation", 0, 1)]
)
def test_a_rollback_moves_only_what_its_scope_names(scope, prompts, changes):
    state = fold([*WRITING_TURN, *move("rollback", 1, scope)])

    assert (len(state.conversation.prompts), len(state.files.applied)) == (prompts, changes)


@table(
    {
        "two undos": ([*TURN, *TURN, *move("undo", 4), *move("undo", 1)], 2),
        "an undo and a redo": ([*TURN, *move("undo", 1), *move("redo", 4)], 0),
        "an undo and a prompt": ([*TURN, *move("undo", 1), PROMPT], 0),
        "an undo and a resume": ([*TURN, *move("undo", 1), RESUMED], 1),
        "an undo and a fork": ([*TURN, *move("undo", 1), FORK], 0),
        "a failed undo": ([*TURN, move("undo", 1)[0], ev.RollbackFailed(message="No.")], 0),
    }
)
def test_how_many_moves_can_be_redone(events, expected):
    assert len(fold(events).redo) == expected


@table(
    {
        "two replies": ([PROMPT, *step("a"), ANSWER], (2, 0.002)),
        "a failed request": ([PROMPT, failure(cost=0.5)], (0, 0.5)),
        "an unknown price": ([PROMPT, replace(ANSWER, cost=None)], (1, None)),
        "an undo": ([*TURN, *move("undo", 1)], (1, 0.001)),
        "a fork": ([*TURN, FORK], (0, 0)),
    }
)
def test_the_steps_and_money_spent(events, expected):
    spent = fold(events).spent

    assert (spent.steps, spent.known_cost) == expected


@table(
    {
        "counts from when it is set": ([*TURN, ev.BudgetSet(max_steps=2)], 3),
        "survives a resume": ([ev.BudgetSet(max_steps=2), *TURN, RESUMED], 2),
        "survives a cost limit": ([ev.BudgetSet(max_steps=2), ev.BudgetSet(max_cost=1)], 2),
        "ends at a fork": ([ev.BudgetSet(max_steps=2), FORK], None),
    }
)
def test_the_step_limit(events, expected):
    assert fold(events).budget.steps == expected


@table(
    {
        "granted twice": ([GRANT, GRANT], ("r",)),
        "revoked": ([GRANT, ev.GrantRevoked(rule="r")], ()),
        "undone": ([GRANT, *move("undo", 1)], ("r",)),
        "in a fork of one's own log": ([GRANT, replace(FORK, trusted=True)], ("r",)),
        "in a fork of another's log": ([GRANT, FORK], ()),
        "imported": ([GRANT, IMPORT], ()),
    }
)
def test_which_grants_hold(events, expected):
    assert fold(events).authority.grants == expected


@table(
    {
        "started": (JOB, [1]),
        "undone": ([*JOB, *move("undo", 1)], [1]),
        "ended": ([*JOB, ev.JobEnded(job=1)], []),
    }
)
def test_which_jobs_are_running(events, expected):
    assert [job.id for job in fold(events).jobs] == expected


@table(
    {
        "a smaller one from the server": ([PROMPT, failure("overflow", window=500)], 500),
        "a larger one from the server": ([PROMPT, failure("overflow", window=10**6)], 100_000),
        "another model's": ([ev.ModelSwitched(model=replace(MODEL, window=9))], 9),
    }
)
def test_the_context_window(events, expected):
    assert fold(events).window == expected


@table(
    {
        "this format": ([RESUMED], False),
        "a later format": ([replace(RESUMED, format=FORMAT + 1), RESUMED], True),
        "an unknown event": ([ev.Unknown(name="later")], True),
    }
)
def test_whether_a_log_is_too_new_to_continue(events, expected):
    assert bool(fold(events).too_new) == expected


@table(
    {
        "a second start": ([], START),
        "a second result": ([PROMPT, *step("a")], finished("a")),
        "a result out of order": ([PROMPT, calls("a", "b")], finished("b")),
        "a call out of order": ([PROMPT, calls("a", "b")], started("b")),
        "a call that starts twice": ([PROMPT, calls("a"), started("a")], started("a")),
        "output without a call": ([PROMPT], ev.ToolOutput(text="x")),
        "a reply before a result": ([PROMPT, calls("a")], ANSWER),
        "a prompt before a result": ([PROMPT, calls("a")], PROMPT),
        "an end before a result": ([PROMPT, calls("a")], ENDED),
        "a summary without a compaction": (TURN, ev.Compacted(summary="")),
        "a rollback to the future": (TURN, move("rollback", 5)[0]),
        "a rollback without a plan": (TURN, move("undo", 1)[1]),
        "a redo without an undo": ([*TURN, move("redo", 1)[0]], move("redo", 1)[1]),
    }
)
def test_an_event_that_cannot_follow_is_refused(events, expected):
    fold(events)
    with pytest.raises(IllegalEvent):
        fold([*events, expected])


def test_a_part_of_a_manifest_takes_the_place_of_the_latest_one_only_so_often():
    first = ev.Checkpoint(cause="manifest", manifest="part")
    rest = ev.Checkpoint(cause="manifest", manifest="whole", completes=2)

    state = fold([first, *WRITING_TURN, rest])

    assert [(each.seq, each.manifest) for each in state.files.checkpoints] == [
        (2, "whole"),
        (6, None),
    ]
    for events in ([PROMPT, rest], [first, first, rest], [first, *[rest] * 201]):
        with pytest.raises(IllegalEvent):
            fold(events)


def test_a_log_must_begin_with_its_start():
    with pytest.raises(IllegalEvent):
        reduce(None, PROMPT)


def test_reducing_leaves_the_earlier_state_as_it_was():
    events = [*WRITING_TURN, GRANT, *compaction(), *move("undo", 1), *JOB]
    states = [fold([])]
    for seq, event in enumerate(events, 2):
        states.append(reduce(states[-1], replace(event, seq=seq)))

    for count, state in enumerate(states):
        again = fold(events[:count])
        assert state.conversation.context == again.conversation.context
        assert (state.spent, state.authority, state.jobs) == (
            again.spent,
            again.authority,
            again.jobs,
        )
        assert (len(state.past), len(state.redo)) == (len(again.past), len(again.redo))

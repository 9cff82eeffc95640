import pytest

from refold.runtime.loop.repetition import repeats_itself
from support.approvals import turn
from support.scripted_provider import Reply
from support.user import shell

SENTENCE = "Let me check the file once more. "


@pytest.mark.parametrize("cycle", [["echo in 0.$RANDOM s"], ["echo a", "echo b"]])
def test_the_same_calls_get_reminders_and_then_end_the_turn(user, cycle):
    done = turn(user, *(shell(command) for command in cycle * 20))

    assert len(done.requests) == 8 * len(cycle) and done.answer.reason == "failed"
    assert "8 times in a row" in done.answer.message
    assert sum("the same calls" in text for text in done.said) == 2
    assert user.run("replay", "last").code == 0


def test_the_same_call_with_new_results_is_progress(user):
    done = turn(user, *(shell("echo >> a; wc -l < a") for _ in range(9)))
    assert done.answer.reason == "done" and done.said == ["Go."]


@pytest.mark.parametrize("field", ["text", "reasoning"])
def test_a_reply_that_repeats_itself_is_cut_short_and_kept_out_of_the_context(user, field):
    done = turn(user, Reply(**{field: [SENTENCE] * 3000}))

    assert done.answer.text == "Done." and done.requests[0].body == done.requests[1].body
    assert "repeating" in user.events("model_failed")[0]["message"]
    assert user.logged().count(SENTENCE.encode()) < 500


def test_long_text_is_a_loop_only_if_it_repeats_exactly():
    assert repeats_itself("Intro. " + SENTENCE * 300) and not repeats_itself(SENTENCE * 50)
    assert not repeats_itself("".join(f"{n}. {SENTENCE}" for n in range(1000)))
    assert repeats_itself("!" * 9000, was_cut_off=True) and not repeats_itself("0, " * 9000)

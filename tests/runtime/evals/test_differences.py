import itertools
import re
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from refold.runtime.evals.scores import differences, holm, sign_flip_test
from refold.runtime.trials import Run
from support.evals import fake_provider, write_tasks
from support.scripted_provider import Reply, ToolCall


@given(st.lists(st.fractions(-1, 1, max_denominator=4), max_size=7))
def test_the_p_value_is_the_share_of_sign_flips_that_are_as_extreme(gaps):
    totals = [sum(each) for each in itertools.product(*((gap, -gap) for gap in gaps))]
    extreme = sum(abs(total) >= abs(sum(gaps)) for total in totals)
    assert sign_flip_test(gaps) == pytest.approx(extreme / len(totals))


@pytest.mark.parametrize(
    ("better", "worse", "p_value"), [(6, 0, 0.03125), (9, 1, 0.021484), (5100, 4900, 0.0455)]
)
def test_single_runs_give_mcnemars_test(better, worse, p_value):
    gaps = [Fraction(1)] * better + [Fraction(-1)] * worse + [Fraction(0)] * 30
    assert sign_flip_test(gaps) == pytest.approx(p_value, abs=1e-4)


def test_several_comparisons_are_corrected():
    assert holm([0.04, 0.01, 0.03]) == pytest.approx([0.06, 0.03, 0.06])


def test_only_tasks_that_both_were_judged_on_are_paired():
    def runs(model, *outcomes):
        return [Run(task=str(n), model=model, outcome=each) for n, each in enumerate(outcomes)]

    first, second = runs("a", "failed", "passed", "error"), runs("b", "passed", "error", "failed")
    [found] = differences([first, second])
    assert (found.tasks, found.better, found.worse, found.difference) == (1, 1, 0, 1)


def test_harnesses_and_efforts_run_the_same_tasks(user):
    write_tasks(user, {"name": "one"})
    fix = Reply(calls=[ToolCall("bash", {"command": "echo 42 > answer"})])
    arguments = ["eval", "tasks.toml", "--model", "lab/m", "--harness=minimal", "--harness=bash"]
    with fake_provider(user, m=fix) as lab:
        first = user.run(*arguments, "--effort=low").expect()
        offered = {turn.json()["tools"][0]["function"]["name"] for turn in lab.turns}
        both = user.run(*arguments, "--effort=low", "--effort=high", "--json").expect().lines[0]

    assert offered == {"exec_command", "bash"}
    assert re.search(r"\(bash harness\) +lab/m \(minimal harness\) +1 +0 +0 +\+0 points", first.out)
    assert both["reused"] == 2 and len(both["differences"]) == 3
    assert [each["variant"] for each in both["scores"]] == [
        f"effort {effort}, {harness} harness"
        for effort in ("low", "high")
        for harness in ("minimal", "bash")
    ]

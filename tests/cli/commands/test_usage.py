import json
import shutil
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest

from refold.events import types as ev
from refold.events.values import Text, Usage
from refold.runtime.providers.catalog import ModelChoice, choose
from support import scripted_provider as scripted
from support.logs import new_journal
from support.user import DONE


def noon(day):
    return int(datetime(2027, 3, day, 12, tzinfo=UTC).timestamp() * 1000)


def reply(day, cost, usage=Usage(1000, 500, 0, 10)):  # noqa: B008
    return ev.ModelReplied(ts=noon(day), parts=(Text("Done."),), stop="end", usage=usage, cost=cost)


def switch(model):
    return ev.ModelSwitched(model=choose(ModelChoice(model=model)))


def write_log(user, name, *events, workspace="/project"):
    with closing(new_journal(user.home / "sessions" / f"{name}.jsonl", Path(workspace))) as journal:
        for event in events:
            is_request = isinstance(event, ev.ModelReplied | ev.ModelFailed)
            if is_request:
                journal.append(ev.UserMessage(text='{"type":"model_replied","cost":9}'))
            journal.append(event)
            if is_request:
                journal.append(ev.TurnEnded(reason="done"))


def report(user, *command):
    return json.loads(user.run(*command, "--json", env=user.env | {"TZ": "UTC"}).expect().out)


def costs(rows, name):
    return {row[name]: row["cost"] for row in rows}


def test_usage_by_day_project_and_model(user):
    write_log(user, "a", reply(1, 1.0), switch("openai/gpt-6-luna"), reply(2, 2.0))
    write_log(user, "b", reply(2, 4.0), workspace=user.project)
    usage = report(user, "usage")

    assert costs(usage["by_day"], "day") == {"2027-03-01": 1, "2027-03-02": 6}
    assert costs(usage["by_project"], "project") == {"/project": 3, str(user.project): 4}
    assert costs(usage["by_model"], "model") == {
        "deepseek/deepseek-flash": 5,
        "openai/gpt-6-luna": 2,
    }
    assert user.run("usage").out.split()[-6:] == ["total", "3", "3,000", "50%", "30", "$7.0000"]
    assert report(user, "usage", "--since", "2027-03-02")["total"]["cost"] == 6
    assert report(user, "usage", "--until", "2027-03-01")["total"]["cost"] == 1
    assert report(user, "usage", "--here")["total"]["cost"] == 4


def test_a_failure_counts_if_it_was_billed(user):
    failure = {"kind": "server", "message": "", "retryable": False}
    billed = ev.ModelFailed(**failure, usage=Usage(input=50), cost=0.5)
    write_log(user, "a", ev.ModelFailed(**failure), billed)
    total = report(user, "usage")["total"]

    assert (total["requests"], total["cost"]) == (1, 0.5)


def test_an_unknown_price_is_not_zero(user):
    write_log(user, "a", reply(1, 1.0), switch("openai/next"), reply(2, None))
    total = report(user, "usage")["total"]

    assert (total["cost"], total["priced_cost"], total["unpriced_requests"]) == (None, 1, 1)
    assert "unknown" in user.run("usage", "--by", "model").out.splitlines()[2]
    assert "the saving is unknown" in user.run("status", "a").out


def test_identical_requests_in_two_sessions_both_count(user):
    write_log(user, "a", reply(1, 1.0))
    write_log(user, "b", reply(1, 1.0))
    assert report(user, "usage")["total"]["cost"] == 2


def test_copies_count_once_also_when_the_original_is_gone(user):
    user.work("One.")
    user.work("Two.", resume="last")
    original, before = user.log, report(user, "usage")
    user.run("export", original.stem, "-o", user.root / "export").expect()
    user.run("import", user.root / "export").expect()
    user.run("import", user.root / "export").expect()
    user.run("fork", original.stem, "--at", "turn:2").expect()
    fork = user.run("fork", original.stem).expect().out.strip()
    damaged = shutil.copy(original, original.with_stem("damaged"))
    damaged.write_bytes(b"x" + damaged.read_bytes())
    user.run("salvage", "damaged").expect()

    assert before["total"]["requests"] == 2 and report(user, "usage") == before
    user.run("delete", original.stem).expect()
    damaged.unlink()
    assert report(user, "usage")["total"] == before["total"]
    user.work("Three.", resume=fork)
    assert report(user, "usage")["total"]["requests"] == 3


def test_a_summary_counts(user):
    for prompt in ("One. " * 20_000, "Two. " * 20_000):
        user.work(prompt, resume="last" if user.logs() else None)
    with scripted.ScriptedProvider(lambda _: scripted.Reply(text="A summary.")) as provider:
        user.run("compact", "--base-url", provider.url).expect()

    assert report(user, "usage")["total"]["requests"] == 2 + len(provider.turns) == 3


def test_empty_torn_and_missing_logs_are_no_error(user):
    assert "No requests yet" in user.run("usage").expect().err
    write_log(user, "a", reply(1, 1.0))
    user.log.write_bytes(user.log.read_bytes() + b'{"type":"model_replied","se')
    (user.home / "sessions" / "empty.jsonl").touch()

    assert report(user, "usage")["total"]["cost"] == 1
    assert "later" in user.run("usage", "--since", "2027-03-02", "--until", "2027-03-01").err


def test_status_shows_the_hit_rates_and_what_the_cache_saved(user):
    user.configure(
        "[providers.anthropic]\nprices = {input = 2, cache_read = 1, cache_write = 3, output = 9}"
    )
    written, read = Usage(100_000, 0, 100_000, 5), Usage(400_000, 300_000, 0, 5)
    write_log(user, "a", switch("anthropic"), reply(1, 1.0, written))
    write_log(user, "b", switch("anthropic"), reply(1, 1.0, written), reply(1, 1.0, read))

    assert "cost $0.1000 more than it saved" in user.run("status", "a").out
    cache = report(user, "status", "b")["cache"]
    assert cache == pytest.approx({"latest": 0.75, "overall": 0.6, "saved": 0.2})
    fork = user.run("fork", "b").expect().out.strip()
    assert report(user, "status", fork)["cache"] == {"latest": None, "overall": None, "saved": 0}


def test_status_shows_the_sessions_access(user):
    user.ask("Go.", [DONE], "--permission", "ask", "--network").expect()

    assert "ask, workspace-write, network" in user.run("status").expect().out
    assert report(user, "status")["access"]["permission"] == "ask"


def test_columns_line_up_beside_a_folder_with_a_chinese_name(user):
    write_log(user, "a", reply(1, 0.5), workspace="/项目项目项目")
    lines = user.run("usage", "--by", "project").expect().out.splitlines()
    row, total = lines[1], lines[-1]

    assert row.startswith("/项目") and row.index("$") + 6 == total.index("$")  # Six are wide.

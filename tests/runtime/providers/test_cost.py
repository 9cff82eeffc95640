import json
import signal
import threading
from collections import ChainMap
from datetime import datetime

import pytest

from refold.events.values import Usage
from refold.runtime import ModelChoice
from refold.runtime.providers.catalog import choose, providers
from refold.runtime.providers.failures import Failure
from refold.runtime.providers.prices import cost, prices_at
from support import scripted_provider
from support.scripted_provider import HttpError, Raw, Reply
from support.strict_hosts import give_keys
from support.user import DONE, wait_until

MILLION = 10**6
PEAK = "2027-01-04T02:00Z"
TOP_LEVEL = {"prompt_cache_hit_tokens": 400_000, "prompt_cache_miss_tokens": 100_000}
NESTED = {"prompt_tokens_details": {"cached_tokens": 400_000}}


def billed(user, model, usage):
    give_keys(user)
    frame = {"choices": [{"delta": {"content": "Hi."}, "finish_reason": "stop"}], "usage": usage}
    stream = Raw(f"data: {json.dumps(frame)}\n\n".encode())
    return user.work("Go.", [stream], model=model, transport="chat")[0].spent.known_cost


@pytest.mark.parametrize(
    ("model", "when", "usage", "dollars"),
    [
        ("deepseek", PEAK, Usage(MILLION, 0, 0, MILLION), 1.50),
        ("deepseek", PEAK, Usage(MILLION, MILLION), 0.006),
        ("deepseek", "2027-01-04T04:00Z", Usage(MILLION), 0.15),
        ("deepseek", "2027-01-04T09:59Z", Usage(MILLION), 0.30),
        ("deepseek", "2027-01-02T02:00Z", Usage(MILLION), 0.15),  # A Saturday.
        ("deepseek", "2027-02-08T02:00Z", Usage(MILLION), 0.15),  # A Monday of the Spring Festival.
        ("deepseek/deepseek-v4-flash", PEAK, Usage(MILLION), 0.30),
        ("anthropic", "2027-01-02T02:00Z", Usage(3 * MILLION, MILLION, MILLION), 2 + 0.10 + 2.50),
        ("openai", PEAK, Usage(272_000, 0, 0, MILLION), 0.544 + 10),
        ("openai", PEAK, Usage(300_000, 100_000, 0, MILLION), 0.8 + 0.02 + 15),
        ("anthropic/claude-haiku-5-5", PEAK, Usage(200_000), 0.10),
        ("anthropic/claude-opus-4-8", PEAK, Usage(MILLION), 5),
        ("qwen/qwen3.7-plus", PEAK, Usage(300_000), 0.36),
        ("zai-coding", PEAK, Usage(MILLION), 0),
    ],
)
def test_each_token_is_priced_once_by_the_hour_and_the_prompts_length(model, when, usage, dollars):
    at_s = datetime.fromisoformat(when).timestamp()
    prices = prices_at(providers(), choose(ModelChoice(model=model)), at_s, usage.input)
    assert cost(prices, usage) == pytest.approx(dollars)


@pytest.mark.parametrize(
    ("model", "usage", "dollars"),
    [
        ("openrouter", {"prompt_tokens": 9, "cost": 0.25}, 0.25),
        (
            "openrouter",
            {"cost": 1, "is_byok": True, "cost_details": {"upstream_inference_cost": 2}},
            3,
        ),
        ("openrouter/openrouter/auto", {"prompt_tokens": 9, "cost": -1}, None),
        ("xai", {"prompt_tokens": 9, "cost_in_usd_ticks": 5 * 10**9}, 0.5),
        ("kimi", {"prompt_tokens": MILLION, "cached_tokens": MILLION, "cost": 77}, 0.20),
        ("kimi", None, None),
        ("kimi/next", {"prompt_tokens": 9}, None),
        ("llamacpp", None, 0),
    ],
)
def test_a_cost_is_the_providers_own_or_the_lists_or_unknown(user, model, usage, dollars):
    assert billed(user, model, usage) == dollars


@pytest.mark.parametrize("spellings", [[TOP_LEVEL], [NESTED], [TOP_LEVEL, NESTED]])
def test_cached_tokens_are_priced_once_however_they_are_reported(user, spellings):
    prices = "prices = {input = 10, cache_read = 1, output = 0}"
    user.configure(f"[providers.deepseek.models.deepseek-flash]\n{prices}")
    usage = dict(ChainMap({"prompt_tokens": 500_000}, *spellings))
    assert billed(user, "deepseek", usage) == pytest.approx(0.1 * 10 + 0.4 * 1)


def test_prices_in_the_settings_hold_at_every_hour(user):
    user.configure("[providers.deepseek.models.deepseek-flash]\nprices = {input = 2, output = 3}")
    usage = {"prompt_tokens": 500_000, "prompt_cache_hit_tokens": 9, "completion_tokens": MILLION}
    assert billed(user, "deepseek", usage) == 4


def test_a_cost_limit_is_refused_where_it_could_not_be_kept(user):
    run = user.ask("Go.", [DONE], "--model", "deepseek/next", "--max-cost", "1")
    assert run.code == 2 and run.requests == [] and "price of deepseek/next is unknown" in run.err

    user.configure('[providers.deepseek.models."next"]\nprices = { input = 1.5, output = 6 }')
    script = [Reply(text="Hi.", usage=scripted_provider.Usage(1000, 200_000))]
    user.ask("Go.", script, "--continue").expect()
    user.ask("Go.", script, "--continue").expect(3)


def test_a_cost_limit_stops_a_run_whose_provider_reports_no_usage(user):
    silent = Reply(calls=[scripted_provider.Shell("ls")], usage=scripted_provider.Usage(0, 0))

    run = user.ask("Go.", [silent, DONE], "--max-cost", "1")

    assert (run.code, len(run.requests)) == (3, 1) and "did not report" in run.err
    user.ask("Go.", [DONE], "--continue", "--max-cost", "1").expect()


@pytest.mark.parametrize(
    ("status", "error", "kind"),
    [
        (429, {"code": "1113", "message": "余额不足"}, "quota"),
        (429, {"code": "1302", "message": "High concurrency"}, "rate_limit"),
        (400, {"code": "1261", "message": "超长"}, "overflow"),
        (429, {"type": "exceeded_current_quota_error", "message": "No"}, "quota"),
        (429, {"type": "engine_overloaded_error", "message": "No"}, "rate_limit"),
        (429, {"message": "usage limit exceeded (2056)"}, "quota"),
        (429, {"code": "subscription_sharing_usage_limit_exceeded", "message": "No"}, "quota"),
        (503, {"code": "subscription_sharing_usage_unavailable", "message": "No"}, "server"),
        (
            429,
            {"message": "No", "details": {"error_code": "enforced_spend_limit_reached"}},
            "quota",
        ),
        (403, "Your team has used all available credits", "quota"),
        (429, {"message": "Rate limit: over the context length for a minute"}, "rate_limit"),
    ],
)
def test_running_out_of_money_is_told_from_a_rate_limit(status, error, kind):
    assert Failure.reported({"error": error}, status).kind == kind


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (HttpError(401, "Bad key"), "Check DEEPSEEK_API_KEY"),
        (HttpError(402, "Insufficient Balance"), "Add credit"),
        (HttpError(429, "Later", {"Retry-After": "7200"}), "Wait 120 minutes"),
        (HttpError(400, "prompt is too long"), "refold compact"),
    ],
)
def test_a_failure_is_shown_with_what_to_do_next(user, error, advice):
    last_line = user.ask("Go.", [error] * 3).expect(1).err.splitlines()[-1]
    assert f"deepseek answered {error.status}: {error.message}" in last_line and advice in last_line


def test_a_killed_request_is_estimated_and_counts_once(user):
    user.configure("[providers.deepseek]\nprices = { input = 10, output = 100 }")
    stalled = Reply(reasoning=["x" * 3000] * 9, cut_after=6, stall_s=60)
    with user.asking("Many words. " * 10_000, [stalled], "--max-cost", "0.3"):
        wait_until(lambda: user.logged().count(b"x" * 3000) == 3)

    def total():
        return user.run("usage", "--json").lines[0]["total"]

    killed = total()
    assert killed["usage"]["input"] > 40_000 and killed["usage"]["output"] == pytest.approx(
        3000, 0.01
    )
    assert killed["cost"] == pytest.approx((killed["usage"]["input"] + 30_000) / 100_000, 0.01)
    assert user.run("status", "last", "--json").lines[0]["cost"] == killed["cost"]

    assert user.ask("Go on.", [DONE], "--continue").expect(3).requests == []
    assert total() == killed and user.events("model_failed")[0]["estimated"]


def test_a_request_that_is_interrupted_before_any_reply_is_estimated(user):
    arrived, release = threading.Event(), threading.Event()

    def never(request):
        arrived.set()
        release.wait(30)
        return DONE

    with user.asking("Go.", never) as process:
        assert arrived.wait(30)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
        release.set()

    [failed] = user.events("model_failed")
    assert failed["estimated"] and failed["usage"]["input"] and failed["cost"]

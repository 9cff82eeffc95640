import json

import pytest

from refold.events.errors import UsageError
from refold.runtime import ModelChoice
from refold.runtime.config.settings import load
from refold.runtime.providers.catalog import choose, providers
from support.scripted_provider import Reply, ScriptedProvider, Usage
from support.strict_hosts import give_keys
from support.user import DONE

THINKING_ON = {"type": "enabled", "clear_thinking": False}
MARK = {"type": "ephemeral"}


def body_for(user, model, **choice):
    give_keys(user)
    user.env["KIMI_API_KEY"] = "key-for-kimi-0123456789"
    return user.work("Go.", model=model, **choice)[1][0].json()


@pytest.mark.parametrize("name", providers())
def test_every_provider_works_with_a_model_that_is_not_listed(user, name):
    body = body_for(user, f"{name}/next-years/model")

    assert body["model"] == "next-years/model"
    assert user.events("turn_ended")[0]["reason"] == "done"


@pytest.mark.parametrize(
    ("model", "effort", "fields"),
    [
        ("openai/gpt-6-luna", "off", {"reasoning": {"effort": "none"}, "store": False}),
        ("openai/gpt-6.3-astra", "off", {"reasoning": {"effort": "low", "summary": "auto"}}),
        ("openai/gpt-5.4", "max", {"reasoning": {"effort": "xhigh", "summary": "auto"}}),
        ("openai/gpt-4.1", "max", {"reasoning": None, "include": None}),
        ("chatgpt", "high", {"max_output_tokens": None, "instructions": None, "store": False}),
        ("anthropic", "max", {"output_config": {"effort": "max"}}),
        ("anthropic/claude-opus-5-6", "off", {"output_config": {"effort": "low"}}),
        ("anthropic/claude-haiku-5-5", "off", {"thinking": {"type": "disabled"}}),
        ("anthropic/claude-haiku-4-5", "off", {"thinking": None, "output_config": None}),
        ("glm", "off", {"thinking": THINKING_ON, "reasoning_effort": "low"}),
        ("glm/glm-5.1", "max", {"thinking": THINKING_ON, "reasoning_effort": None}),
        ("glm/glm-5.1", "off", {"thinking": {"type": "disabled"}}),
        ("kimi", "off", {"reasoning_effort": "low", "thinking": None}),
        ("kimi/kimi-k2.7-code", "off", {"thinking": {"type": "enabled"}}),
        ("kimi/kimi-k2.6", "high", {"thinking": {"type": "enabled", "keep": "all"}}),
        ("minimax", "off", {"output_config": {"effort": "low"}, "cache_control": None}),
        ("xai", "max", {"reasoning": {"effort": "xhigh"}}),
        ("openrouter", "off", {"reasoning": {"effort": "none"}, "cache_control": None}),
        ("openrouter/anthropic/claude-opus-5.6", "high", {"cache_control": MARK}),
        ("openai/gpt-5.1", "max", {"reasoning": {"effort": "high", "summary": "auto"}}),
        ("anthropic/claude-opus-4-8", "off", {"thinking": {"type": "disabled"}}),
        ("gemini", "off", {"reasoning_effort": "low"}),
        ("qwen", "off", {"enable_thinking": False}),
        ("mistral/mistral-medium-latest", "low", {"reasoning_effort": "high"}),
        ("mistral/codestral-latest", "high", {"reasoning_effort": None, "max_tokens": 4096}),
        ("groq", "max", {"reasoning_effort": "high", "max_tokens": None}),
        ("llama.cpp", "high", {"reasoning_effort": None, "thinking": None}),
    ],
)
def test_effort_and_quirks_are_spelled_as_each_provider_wants(user, model, effort, fields):
    body = body_for(user, model, effort=effort)
    assert {name: body.get(name) for name in fields} == fields


def test_a_thinking_budget_stays_under_the_output_limit(user):
    give_keys(user)
    user.work("Go.", [Reply(text="Hi.", usage=Usage(175_000))], model="anthropic/claude-haiku-4-5")
    body = user.work("Go.", resume="last", effort="max")[1][0].json()

    assert 1024 <= body["thinking"]["budget_tokens"] < body["max_tokens"] < 25_000


@pytest.mark.parametrize("model", ["anthropic", "openai", "chatgpt", "openrouter", "glm", "xai"])
def test_each_request_extends_the_last_and_asks_for_the_same_cache(user, model):
    give_keys(user)
    script = [Reply(reasoning="Hm.", text="Hi.")]
    old = user.work("One.", script, model=model)[1][0]
    new = user.work("Two.", script, resume="last")[1][0]
    body = new.json()

    assert new.body.startswith(old.body[: old.body.index(b'"One."}')])
    assert [bool(event.get("base")) for event in user.events("model_requested")] == [False, True]
    assert body.get("prompt_cache_key") == old.json().get("prompt_cache_key")
    assert ("prompt_cache_key" in body) == (model in ("openai", "chatgpt", "xai"))
    if model == "anthropic":
        assert body["cache_control"] == body["system"][0]["cache_control"] == MARK


def test_five_lines_of_settings_add_a_provider(user):
    user.env["ACME_TOKEN"] = "acme-0123456789"
    with ScriptedProvider([DONE]) as server:
        user.configure(
            f'[providers.acme]\nbase_url = "{server.url}/v1/"\nkey_variable = "ACME_TOKEN"\n'
            'model = "big"\noptions = { temperature = 0.2 }\n',
        )
        run = user.run("--model", "acme", "-p", "Is acme-0123456789 my key?").expect()
    [request] = server.turns

    assert (request.path, request.headers["authorization"]) == (
        "/v1/chat/completions",
        "Bearer acme-0123456789",
    )
    assert set(request.json()) == {
        *("model", "stream", "stream_options", "tools", "messages", "max_tokens", "temperature")
    }
    assert "unknown" in run.err and b"acme-0123456789" not in user.stored()


def test_a_provider_like_another_gets_its_quirks_but_not_its_key(user):
    user.configure('[providers.relay]\nbase_url = "http://relay.invalid"\nlike = "deepseek"\n')
    _, [request] = user.work("Go.", model="relay")

    assert request.json()["reasoning"] == {"effort": "max"}
    assert "authorization" not in request.headers


@pytest.mark.parametrize(
    ("lines", "line", "complaint"),
    [
        ('[providers.acme]\nmodel = "m"', 2, "needs a base_url"),
        ('[providers.zai]\n\nbaseurl = "http://a"', 4, "baseurl is not a setting"),
        ('[providers.acme]\nbase_url = "http://me:sk-secret@a"', 3, "without a password"),
        ('[providers.zai]\nkey_variable = "sk-secret"', 3, "not the key"),
        ('[providers.zai]\ntransport = "grpc"', 3, "Use one of: chat, responses, messages"),
        ('[providers.zai]\ntransport = "messages"', 3, "can be chat"),
        ('[providers.zai.models."glm-9.1"]\nwindow = "1M"', 3, "Expected `int"),
        ("[providers.zai]\nprices = { input = -1, output = 1 }", 3, ">= 0"),
        ("[providers.zai]\nprices = { input = nan, output = 1 }", 3, ">= 0"),
        ("[providers.zai]\nprices = { input = 1 }", 3, "output"),
        ("[providers.zai]\noptions = { stream = false }", 3, "refold fills in"),
        ("[providers.zai]\noptions = { when = 2026-01-01 }", 3, "JSON lacks"),
        ('[providers."My Host"]\nbase_url = "http://a"', 2, "lower-case"),
        ('[providers.a]\nbase_url = "http://a"\nlike = "b"', 4, "takes one of"),
        ('[providers.zai]\nheaders = { "a b" = "c" }', 3, "header's name"),
        ('[providers.zai]\nheaders = { A = "sk-secret\\r\\nB: c" }', 3, "one line of ASCII"),
        ('[providers.zai]\nheaders = { Content-Length = "1" }', 3, "refold fills in"),
        ('[providers.zai]\nkey_command = " "', 3, "is empty"),
        ('[providers.zai]\nkey_command = "a"\nkey_variable = "A"', 3, "Keep one"),
        ("[providers.zai]\n[providers.glm]", 3, "second table"),
        ('[providers.xai]\nbase_url = "https://api.openai.com/v1"', 3, "must not get the key"),
    ],
)
def test_a_fault_in_a_providers_table_names_its_line(user, lines, line, complaint):
    user.configure(f"# Mine.\n{lines}\n")
    with pytest.raises(UsageError) as raised:
        providers(load(user.home, {}))

    assert f"config.toml, line {line}:" in str(raised.value) and complaint in str(raised.value)
    assert "sk-secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("choice", "complaint"),
    [
        ({"model": "claude-opus-5-6"}, "Did you mean anthropic/claude-opus-5-6"),
        ({"model": "ollama"}, "ollama/MODEL"),
        ({"model": "anthropic", "transport": "chat"}, "takes --transport messages"),
        ({"model": "openai", "transport": "chat"}, "Use --transport responses"),
        ({"model": "azure/mine"}, "Set AZURE_OPENAI_ENDPOINT"),
        ({"model": "zai/a\nb"}, "printable"),
        ({"base_url": "https://API.openai.com/v1"}, "Use --model openai"),
    ],
)
def test_a_choice_that_cannot_work_says_why(choice, complaint):
    with pytest.raises(UsageError, match=complaint):
        choose(ModelChoice(**choice))


def test_address_transport_and_id_reset_on_a_switch():
    mine = choose(ModelChoice(model="deepseek/x", transport="chat", base_url="http://a.invalid"))

    assert choose(ModelChoice(effort="low"), mine).base_url == "http://a.invalid"
    assert choose(ModelChoice(model="openai"), mine) == choose(ModelChoice(model="openai"))


def test_the_default_is_the_saved_model_or_else_the_first_with_a_key(user):
    def default():
        return user.work("Go.")[1][0].json()["model"]

    user.env |= {"XAI_API_KEY": "key-for-xai-0123", "ZHIPU_API_KEY": "key-for-zai-0123"}
    assert default() == "deepseek-flash"
    del user.env["DEEPSEEK_API_KEY"]
    assert default() == "glm-5.4"

    user.configure("# Mine.\n")
    assert "OPENAI_API_KEY" in user.run("models", "use", "openai").expect(2).err
    user.run("models", "use", "xai/grok-4.3").expect()
    assert default() == "grok-4.3"
    assert (user.home / "config.toml").read_text() == '# Mine.\nmodel = "xai/grok-4.3"\n'


def test_a_saved_model_that_is_wrong_names_its_line_and_can_be_replaced(user):
    user.configure('\nmodel = "nobody"\n')

    assert "config.toml, line 2" in user.ask("Go.").expect(2).err
    user.run("models", "use", "deepseek").expect()
    user.ask("Go.").expect()


def test_models_lists_what_is_usable_with_window_and_prices(user):
    user.env["ANTHROPIC_API_KEY"] = "key-for-anthropic-0123"
    listed = {entry["model"]: entry for entry in json.loads(user.run("models", "--json").out)}
    table = [line.split() for line in user.run("models", "--all").expect().out.splitlines()]

    assert {name.partition("/")[0] for name in listed} == {"deepseek", "anthropic"}
    assert [name for name in listed if listed[name]["default"]] == ["deepseek/deepseek-flash"]
    assert ["anthropic/claude-opus-5-6", "1,000,000", "yes", "4", "0.2", "20"] in table
    assert any(row[0] == "zai-cn/glm-5.4" and row[3:6] == ["?"] * 3 for row in table)


@pytest.mark.parametrize(
    ("name", "window", "max_output"),
    [
        ("anthropic/claude-opus-4-8", 1_000_000, 128_000),
        ("anthropic/claude-sonnet-4-6-20260217", 1_000_000, 128_000),
        ("openai/gpt-5.2", 272_000, 128_000),
        ("openrouter/qwen/qwen4-max:nitro", 1_000_000, 64_000),
        ("kimi/kimi-k2.7-code-highspeed", 262_144, 65_536),
    ],
)
def test_limits_come_from_the_catalogue(name, window, max_output):
    model = choose(ModelChoice(model=name))
    assert (model.window, model.max_output, model.limits_assumed) == (window, max_output, False)


def test_the_catalogue_has_every_model_that_the_menus_offer():
    offered = [(row, name) for row in providers().values() if row.needs_key for name in row.models]
    assert [name for row, name in offered if row.listing(name).limits_assumed] == []


def test_a_users_own_provider_keeps_a_name_that_is_now_built_in(user):
    user.env["DASHSCOPE_API_KEY"] = "key-for-alibaba-0123"
    user.configure('[providers.qwen]\nbase_url = "http://localhost:8000/v1"\nmodel = "my-qwen"\n')
    _, [request] = user.work("Go.", model="qwen")

    assert "authorization" not in request.headers and "enable_thinking" not in request.json()

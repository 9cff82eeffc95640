"""The built-in providers: their addresses, their quirks and corrections to the model catalogue.

docs/providers.md says how far each one has been checked.
"""

from collections.abc import Callable

from msgspec.structs import replace

from refold.events.values import Wire
from refold.runtime.providers.definitions import (
    ALL_EFFORTS,
    Endpoint,
    Fields,
    Levels,
    Listing,
    PeakHours,
    Prices,
    Provider,
    Tariff,
)

_NO_CHARGE = Tariff(Prices(0, 0, 0, 0))  # For a subscription, or the user's own machine.
_FILLER = "(no reasoning)"
_NO_THINKING = {"thinking": {"type": "disabled"}}
_ALWAYS_THINKS = ALL_EFFORTS[1:]
_CACHE_ALL = {"cache_control": {"type": "ephemeral"}}  # Marks the request's last block.
_ENCRYPTED = {"include": ["reasoning.encrypted_content"]}
# China's public holidays that fall on weekdays. Renew them every year.
_CHINESE_HOLIDAYS = frozenset(
    f"2027-{month:02}-{day:02}"
    for month, days in {
        1: (1,),
        2: (5, 8, 9, 10, 11, 12),
        4: (5,),
        5: (3, 4, 5),
        6: (9,),
        9: (15,),
        10: (1, 4, 5, 6, 7),
    }.items()
    for day in days
)


def _levels(off: Fields, at: Callable[[str], Fields]) -> Levels:
    return {"off": off} | {level: at(level) for level in _ALWAYS_THINKS}


def _on_or_off(on: Fields) -> Levels:
    return _levels(_NO_THINKING, lambda level: {"thinking": {"type": "enabled", **on}})


def _reasoning_effort(level: str) -> Fields:
    return {"reasoning_effort": level}


def _reasoning(level: str) -> Fields:
    return {"reasoning": {"effort": level}}


def _adaptive(**thinking: str) -> Levels:
    on = {"thinking": {"type": "adaptive", **thinking}}
    return _levels(_NO_THINKING, lambda level: {**on, "output_config": {"effort": level}})


def _variant(row: Provider, name: str, title: str, address: str, tariff: Tariff | None) -> Provider:
    """Return a provider that has the same models at another address and with other prices."""
    wire, endpoint = next(iter(row.endpoints.items()))
    return replace(
        row,
        name=name,
        title=title,
        aliases=(),
        address_variable="",
        endpoints={wire: replace(endpoint, address=address)},
        overrides=(*row.overrides, ("*", {"tariff": tariff})),
    )


_EFFORT_LEVELS = _levels(_reasoning_effort("none"), _reasoning_effort)
# A summary keeps the session's effort, because DeepSeek puts the effort at the start of the prompt
# and a change would miss the whole cache. So a summary needs room for that much reasoning.
_DEEPSEEK_API = Endpoint(
    "https://api.deepseek.com", reasoning_filler=_FILLER, summary_max_output=131_072
)
_DEEPSEEK = Provider(
    name="deepseek",
    title="DeepSeek",
    key_variables=("DEEPSEEK_API_KEY",),
    endpoints={
        "responses": replace(
            _DEEPSEEK_API, levels=_levels(_reasoning("none"), _reasoning), freeform_tools=True
        ),
        "chat": replace(_DEEPSEEK_API, levels=_levels(_NO_THINKING, _reasoning_effort)),
        "messages": replace(
            _DEEPSEEK_API,
            address="https://api.deepseek.com/anthropic",
            levels=_levels(_NO_THINKING, lambda level: {"output_config": {"effort": level}}),
        ),
    },
    models=("deepseek-flash", "deepseek-v4-pro"),
    catalogue="deepseek",
    unlisted=Listing(1_000_000, 64_000),
    overrides=(("*", {"efforts": ALL_EFFORTS}),),
    effort="max",
    peak_hours=PeakHours((1, 2, 3, 6, 7, 8, 9), _CHINESE_HOLIDAYS),
)

_OPENAI_RESPONSES = Endpoint(
    "https://api.openai.com/v1",
    _levels(
        _reasoning("none"),
        lambda level: {"reasoning": {"effort": level, "summary": "auto"}, **_ENCRYPTED},
    ),
    {"store": False},
    signed_reasoning=True,
    freeform_tools=True,
    developer_prompt=True,
    cache_key=True,
)
_OPENAI = Provider(
    name="openai",
    title="OpenAI",
    key_variables=("OPENAI_API_KEY",),
    address_variable="OPENAI_BASE_URL",
    endpoints={
        "responses": _OPENAI_RESPONSES,
        "chat": Endpoint(
            _OPENAI_RESPONSES.address,
            _EFFORT_LEVELS,
            max_output_field="max_completion_tokens",
            signed_reasoning=True,
            cache_key=True,
        ),
    },
    models=("gpt-6.2-sol", "gpt-6.3-astra", "gpt-6.1-terra", "gpt-6-luna", "gpt-5.6-sol"),
    catalogue="openai",
    unlisted=Listing(272_000, 64_000, efforts=("low", "high")),
    overrides=(
        ("gpt-4*", {"efforts": ()}),
        # Longer input is either rejected or costs twice as much.
        ("gpt-5*", {"window": 272_000}),
        ("gpt-6*", {"window": 272_000}),
        *((f"gpt-{new}*", {"reasons_on_chat": False}) for new in ("5.4", "5.5", "5.6", "6")),
    ),
)
_CHATGPT = replace(
    _variant(_OPENAI, "chatgpt", "OpenAI, ChatGPT plan", _OPENAI_RESPONSES.address, _NO_CHARGE),
    aliases=("openai-codex",),
    key_variables=(),
    sign_in=True,
    endpoints={"responses": replace(_OPENAI_RESPONSES, max_output_field="", tools_in_input=True)},
)
# Each customer has an address of their own, and a model's id is the name of their deployment.
_AZURE = replace(
    _OPENAI,
    name="azure",
    title="Azure OpenAI",
    key_variables=("AZURE_OPENAI_API_KEY",),
    key_header="api-key",
    address_variable="AZURE_OPENAI_ENDPOINT",
    root_path="/openai/v1",
    endpoints={wire: replace(each, address="") for wire, each in _OPENAI.endpoints.items()},
    models=(),
    catalogue="azure",
)

_THINKING_BUDGETS: Levels = {
    level: {"thinking": {"type": "enabled", "budget_tokens": tokens}}
    for level, tokens in (("low", 2048), ("high", 16_000), ("max", 32_000))
}
_CLAUDE_4_5 = {"levels": _THINKING_BUDGETS, "efforts": ALL_EFFORTS, "bound_signatures": False}
_ANTHROPIC = Provider(
    name="anthropic",
    title="Anthropic",
    key_variables=("ANTHROPIC_API_KEY",),
    address_variable="ANTHROPIC_BASE_URL",
    token_variable="ANTHROPIC_AUTH_TOKEN",
    endpoints={
        "messages": Endpoint(
            "https://api.anthropic.com",
            _adaptive(display="summarized"),
            _CACHE_ALL,
            signed_reasoning=True,
            eager_tool_input=True,
            cache_marks=True,
        )
    },
    models=(
        "claude-sonnet-5-6",
        "claude-sonnet-5-5",
        "claude-opus-5-6",
        "claude-opus-5-5",
        "claude-fable-5-2",
        "claude-haiku-5-5",
        "claude-haiku-4-5",
    ),
    catalogue="anthropic",
    unlisted=Listing(200_000, 64_000, efforts=_ALWAYS_THINKS, bound_signatures=True),
    overrides=tuple((f"claude-{size}-4-5*", _CLAUDE_4_5) for size in ("haiku", "sonnet", "opus")),
)

_OPENROUTER = Provider(
    name="openrouter",
    title="OpenRouter",
    key_variables=("OPENROUTER_API_KEY",),
    endpoints={
        "chat": Endpoint("https://openrouter.ai/api/v1", _levels(_reasoning("none"), _reasoning))
    },
    models=(
        "deepseek/deepseek-v4.1-flash",
        "anthropic/claude-sonnet-5.6",
        "moonshotai/kimi-k3.1-pro",
        "z-ai/glm-5.1",
    ),
    catalogue="openrouter",
    unlisted=Listing(128_000, 32_000),
    overrides=(
        ("anthropic/*", {"options": _CACHE_ALL, "bound_signatures": True}),
        ("mistralai/*", {"strict_mistral_rules": True}),
    ),
    reports_cost=True,
)

_KEEP_THINKING = _on_or_off({"clear_thinking": False})
_OLDER_GLM = {"levels": _KEEP_THINKING, "efforts": ALL_EFFORTS}
_GLM_5_1 = {
    "max_output": 131_072,
    "tariff": Tariff(Prices(1.40, 0.26, 1.40, 4.40), "2026-07-02"),
    "vision": False,
    "limits_assumed": False,
}
_ZAI = Provider(
    name="zai",
    title="Z.AI",
    aliases=("glm",),
    key_variables=("ZAI_API_KEY", "ZHIPU_API_KEY", "GLM_API_KEY"),
    endpoints={
        "chat": Endpoint(
            "https://api.z.ai/api/paas/v4",
            _levels(_NO_THINKING, lambda level: _KEEP_THINKING[level] | _reasoning_effort(level)),
            # Without this, Z.AI is silent until a call is complete, and the connection times out.
            {"tool_stream": True},
        )
    },
    models=("glm-5.4", "glm-5.3", "glm-5.3-flash", "glm-5.1"),
    catalogue="zai",
    unlisted=Listing(200_000, 64_000, efforts=_ALWAYS_THINKS),
    overrides=(("glm-4*", _OLDER_GLM | {"max_output": 32_000}), ("glm-5.1", _OLDER_GLM | _GLM_5_1)),
)


def _zai(suffix: str, title: str, address: str, tariff: Tariff | None) -> Provider:
    row = _variant(_ZAI, f"zai-{suffix}", f"Z.AI, {title}", address, tariff)
    return replace(row, aliases=(f"glm-{suffix}",))


_MOONSHOT = Provider(
    name="moonshot",
    title="Moonshot (Kimi)",
    aliases=("kimi",),
    key_variables=("MOONSHOT_API_KEY",),
    endpoints={
        "chat": Endpoint(
            "https://api.moonshot.ai/v1",
            _levels(_NO_THINKING, _reasoning_effort),
            reasoning_filler=_FILLER,
        )
    },
    models=("kimi-k3.1-pro", "kimi-k3", "kimi-k2.7-code", "kimi-k2.6"),
    catalogue="moonshot",
    unlisted=Listing(262_144, 32_768, efforts=_ALWAYS_THINKS),
    overrides=(
        ("kimi-k2*", {"levels": _on_or_off({})}),
        ("kimi-k2.6", {"levels": _on_or_off({"keep": "all"})}),
    ),
)
_KIMI_CODING = replace(
    _variant(
        _MOONSHOT, "kimi-coding", "Kimi For Coding", "https://api.kimi.com/coding/v1", _NO_CHARGE
    ),
    key_variables=("KIMI_API_KEY",),
    models=("kimi-for-coding", "k3.1-pro", "k3"),
    catalogue="kimi-coding",
)

_MINIMAX = Provider(
    name="minimax",
    title="MiniMax",
    key_variables=("MINIMAX_API_KEY",),
    endpoints={"messages": Endpoint("https://api.minimax.io/anthropic", _adaptive())},
    models=("MiniMax-M4", "MiniMax-M3.1-Flash", "MiniMax-M3", "MiniMax-M2.7"),
    catalogue="minimax",
    unlisted=Listing(204_800, 64_000, efforts=_ALWAYS_THINKS),
    overrides=(("MiniMax-M2*", {"efforts": (), "vision": False}),),
)

_XAI = Provider(
    name="xai",
    title="xAI",
    key_variables=("XAI_API_KEY",),
    endpoints={
        "responses": Endpoint(
            "https://api.x.ai/v1",
            _levels(_reasoning("none"), lambda level: _reasoning(level) | _ENCRYPTED),
            {"store": False},
            signed_reasoning=True,
            cache_key=True,
        ),
        "chat": Endpoint(
            "https://api.x.ai/v1",
            _EFFORT_LEVELS,
            session_header="x-grok-conv-id",
            signed_reasoning=True,
        ),
    },
    models=("grok-4.7", "grok-4.3"),
    catalogue="xai",
    unlisted=Listing(256_000, 30_000, efforts=("low", "high", "xhigh")),
    reports_cost=True,
)

_GEMINI = Provider(
    name="gemini",
    title="Google Gemini",
    aliases=("google",),
    key_variables=("GEMINI_API_KEY",),
    endpoints={
        "chat": Endpoint(
            "https://generativelanguage.googleapis.com/v1beta/openai",
            _EFFORT_LEVELS,
            signed_reasoning=True,
            # Google documents this value for calls that Gemini did not make.
            call_extra_filler={"google": {"thought_signature": "skip_thought_signature_validator"}},
        )
    },
    models=("gemini-3.8-flash", "gemini-3.1-pro-preview", "gemini-4-argon", "gemini-4-hydrogen"),
    catalogue="gemini",
    unlisted=Listing(1_048_576, 32_768, efforts=("low", "high")),
    overrides=(("gemini-2.5-pro*", {"efforts": ("low", "high")}),),
)

_QWEN = Provider(
    name="qwen",
    title="Alibaba (Qwen)",
    key_variables=("DASHSCOPE_API_KEY",),
    endpoints={
        "chat": Endpoint(
            "https://dashscope-intl.aliyuncs.com/compatible-mode/v1",
            _levels({"enable_thinking": False}, lambda level: {"enable_thinking": True}),
        )
    },
    models=("qwen4-max", "qwen3.8-max", "qwen3.8-flash", "qwen3.7-plus"),
    catalogue="qwen",
    unlisted=Listing(128_000, 16_384),
    overrides=(("qwen3-coder*", {"efforts": ()}),),
)

_MISTRAL = Provider(
    name="mistral",
    title="Mistral",
    key_variables=("MISTRAL_API_KEY",),
    endpoints={
        "chat": Endpoint(
            "https://api.mistral.ai/v1",
            _EFFORT_LEVELS,
            session_header="x-affinity",
            alternating_roles=True,
            short_call_ids=True,
            stream_options=False,
            cache_key=True,
        )
    },
    models=("mistral-large-4", "mistral-5-flash", "mistral-medium-latest", "mistral-small-latest"),
    catalogue="mistral",
    unlisted=Listing(128_000, 16_384, efforts=()),
)

_GROQ = Provider(
    name="groq",
    title="Groq",
    key_variables=("GROQ_API_KEY",),
    endpoints={
        "chat": Endpoint(
            "https://api.groq.com/openai/v1",
            _EFFORT_LEVELS,
            max_output_field="max_completion_tokens",
        )
    },
    models=("openai/gpt-oss-120b", "qwen/qwen3.8-27b", "openai/gpt-oss-20b"),
    catalogue="groq",
    unlisted=Listing(131_072, 8192, efforts=()),
)


def _if_asked(at: Callable[[str], Fields]) -> Levels:
    """Send no field at the default effort, because an unknown server may reject it."""
    return {"off": at("none"), "low": at("low"), "max": at("high")}


# What a provider in the user's settings starts from. Many chat templates need alternating roles.
COMPATIBLE: dict[Wire, Endpoint] = {
    "chat": Endpoint("", _if_asked(_reasoning_effort), alternating_roles=True),
    "responses": Endpoint("", _if_asked(_reasoning), {"store": False}, signed_reasoning=True),
    "messages": Endpoint("", {"off": _NO_THINKING}, signed_reasoning=True),
}


def _local(name: str, title: str, port: int, off: Fields, limits_path: str = "") -> Provider:
    chat = COMPATIBLE["chat"]
    address, levels = f"http://localhost:{port}/v1", chat.levels | {"off": off}
    return Provider(
        name=name,
        title=title,
        endpoints={"chat": replace(chat, address=address, levels=levels)},
        unlisted=Listing(32_768, 8192, _NO_CHARGE),
        limits_path=limits_path,
    )


_TEMPLATE_OFF = {"chat_template_kwargs": {"enable_thinking": False}}

# If the user has saved no default, the first provider that has a key is used.
KNOWN = (
    _DEEPSEEK,
    _OPENAI,
    _CHATGPT,
    _ANTHROPIC,
    _OPENROUTER,
    _ZAI,
    _zai("coding", "Coding Plan", "https://api.z.ai/api/coding/paas/v4", _NO_CHARGE),
    _zai("cn", "China", "https://open.bigmodel.cn/api/paas/v4", None),
    _zai(
        "coding-cn", "Coding Plan, China", "https://open.bigmodel.cn/api/coding/paas/v4", _NO_CHARGE
    ),
    _MOONSHOT,
    _variant(_MOONSHOT, "moonshot-cn", "Moonshot, China", "https://api.moonshot.cn/v1", None),
    _KIMI_CODING,
    _MINIMAX,
    _variant(_MINIMAX, "minimax-cn", "MiniMax, China", "https://api.minimaxi.com/anthropic", None),
    _XAI,
    _GEMINI,
    _QWEN,
    _variant(
        _QWEN,
        "qwen-cn",
        "Alibaba (Qwen), China",
        "https://dashscope.aliyuncs.com/compatible-mode/v1",
        None,
    ),
    _MISTRAL,
    _GROQ,
    _AZURE,
    _local("ollama", "Ollama", 11434, _reasoning_effort("none"), "/api/ps"),
    replace(
        _local("llamacpp", "llama.cpp", 8080, _TEMPLATE_OFF, "/props"),
        aliases=("llama.cpp",),
        models=("local",),  # It serves the model that it was started with, whatever the id.
    ),
    _local("vllm", "vLLM", 8000, _TEMPLATE_OFF),
)
# In settings written for release 0.1, these names are the user's own providers.
ADDED_AFTER_0_1 = {"gemini", "google", "qwen", "qwen-cn", "mistral", "groq", "azure"}

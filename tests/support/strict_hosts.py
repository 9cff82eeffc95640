"""Servers that imitate one provider each, with its reasoning signatures and its errors."""

import json
import re
from dataclasses import dataclass, field
from itertools import count, pairwise

from refold.runtime.providers.catalog import providers
from refold.runtime.providers.credentials import Credentials, Login
from support.rules import check_request
from support.scripted_provider import HttpError, Reply, ToolCall

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))
_serial = count(1)


@dataclass
class Host:
    model: str
    wire: str
    id_form: str = "call_{}"
    id_rule: str = r".+"
    reasoning: str = "text"  # What it wants back: "text", "signed", "bound" or "none".
    reasoning_field: str = "reasoning_content"
    sees: bool = True
    alternates: bool = False  # Its chat template needs users and assistants to take turns.
    signed: dict = field(default_factory=dict)  # By signature: the text, and all that preceded it.
    followers: dict = field(default_factory=dict)  # By signature: the type of the next item.
    refusals: list = field(default_factory=list)

    @property
    def provider(self):
        return self.model.partition("/")[0]

    @property
    def label(self):
        return f"{self.model.replace('/', '_')}_{self.wire}"

    @property
    def key(self):
        return f"key-for-{self.provider}-0123456789"

    def answer(self, request, *, thinks=True, text="", calls=0):
        body = request.json()
        try:
            self._check(request, body)
        except (AssertionError, KeyError) as error:
            self.refusals.append(repr(error))
            return HttpError(400, "refused")
        number = next(_serial)
        thought = f"thought of {self.provider} number {number}, long enough to be quoted"
        signature = f"seal-{number}-" + "x" * 40
        self.signed[signature] = thought, _preamble(body), _history(body)
        self.followers[signature] = "message" if text else "function_call"
        plan = {"plan": [{"step": f"step {number}", "status": "pending"}]}
        return Reply(
            reasoning=[thought[:9], thought[9:]] if thinks and self.reasoning != "none" else (),
            text=text,
            calls=[ToolCall("update_plan", plan, id=self._call_id(n)) for n in range(calls)],
            signature=signature,
            reasoning_field=self.reasoning_field,
        )

    def _call_id(self, position):
        return self.id_form.format(next(_serial), position=position)

    def _check(self, request, body):
        header = {"azure": "api-key"}.get(self.provider, "authorization")
        given = request.headers.get("x-api-key" if self.wire == "messages" else header, "")
        expected = self.key if providers()[self.provider].needs_key else ""
        assert given.removeprefix("Bearer ") == expected, "a missing key, or another provider's"
        assert (request.protocol, body["model"]) == (self.wire, self.model.partition("/")[2])
        for kind, call_id, _ in check_request(request.body):
            assert kind != "call" or re.fullmatch(self.id_rule, call_id), f"the id {call_id}"
            assert kind != "image" or self.sees, "an image"
            assert kind != "reasoning" or self.reasoning != "none", "reasoning"
        makers = set(re.findall(r"thought of ([\w-]+)", request.body.decode()))
        assert makers <= {self.provider}, "another provider's reasoning"
        assert b"(no reasoning)" not in request.body or self.provider in ("deepseek", "moonshot")
        for signature in re.findall(r"seal-\d+-x+", request.body.decode()):
            assert signature in self.signed, "another model's signature"
        if self.reasoning in ("signed", "bound"):
            self._check_signatures(body)
        if self.wire == "responses" and self.reasoning == "signed":
            _check_item_ids(body, self.followers)
        if self.wire == "chat":
            others = {"reasoning_content", "reasoning", "reasoning_details"} - {
                self.reasoning_field
            }
            assert not any(others & message.keys() for message in body["messages"])
            _check_call_signatures(body, self.reasoning_field == "extra_content")
        if self.alternates:
            _check_alternation(body["messages"][1:])
        assert self.provider != "mistral" or "stream_options" not in body, "an extra field"
        assert self.provider != "zai" or body["tool_stream"], "it would be silent during a call"
        assert self.provider != "chatgpt" or "tools" not in body, "tools outside the input"

    def _check_signatures(self, body):
        history = _history(body)
        for position, entry in enumerate(history):
            for signature, text in _sealed_in(entry):
                thought, preamble, before = self.signed[signature]
                assert text == thought, "the reasoning was changed"
                if self.reasoning == "bound":
                    same = (_preamble(body), history[:position]) == (preamble, before)
                    assert same, "The block is bound to a different conversation"


def _history(body):
    return body.get("input") or body["messages"]


def _preamble(body):
    return json.dumps([body.get("system"), body.get("tools")])


def _sealed_in(entry):
    if entry.get("type") == "reasoning":
        yield entry["encrypted_content"], "".join(part["text"] for part in entry["summary"])
    for detail in entry.get("reasoning_details", ()):
        yield detail["signature"], detail["text"]
    for block in entry["content"] if isinstance(entry.get("content"), list) else ():
        if block["type"] == "thinking":
            yield block["signature"], block["thinking"]


def _check_call_signatures(body, is_required):
    for calls in (message["tool_calls"] for message in body["messages"] if "tool_calls" in message):
        if is_required:
            assert calls[0]["extra_content"]["google"]["thought_signature"], "an unsigned call"
        else:
            assert not any("extra_content" in call for call in calls), "an extra field"


def _check_alternation(messages):
    """Apply the rule of Mistral's templates, which do not count calls and their results."""
    roles = [
        each["role"] for each in messages if each["role"] != "tool" and "tool_calls" not in each
    ]
    assert roles == (["user", "assistant"] * len(roles))[: len(roles)], "roles must alternate"
    assert ("tool", "user") not in pairwise(each["role"] for each in messages), "user after tool"


def _check_item_ids(body, followers):
    assert body["store"] is False and body["include"] == ["reasoning.encrypted_content"]
    for earlier, item in pairwise([{}, *body["input"], {}]):
        if earlier.get("type") == "reasoning":
            follows = "id" in item and item["type"] == followers[earlier["encrypted_content"]]
            assert follows, "reasoning without its required following item"
        if "id" in item and item["type"] != "reasoning":
            assert "id" in earlier, "an item without its reasoning"


def hosts():
    """One for each set of rules. The rows for plans and regions share their provider's."""
    claude = {"id_form": "toolu_{}", "id_rule": r"[A-Za-z0-9_-]{1,64}"}
    gpt = {"id_form": "call_{:050}", "id_rule": r".{1,64}", "reasoning": "signed"}
    return [
        Host("deepseek/deepseek-flash", "responses", "call_00_{}"),
        Host("deepseek/deepseek-v4-pro", "chat", "call_00_{}", sees=False),
        Host("deepseek/deepseek-flash", "messages", "call_00_{}"),
        Host("openai/gpt-6.2-sol", "responses", **gpt),
        Host("openai/gpt-5.2", "chat", id_rule=r".{1,40}", reasoning="none"),
        Host("chatgpt/gpt-6.2-sol", "responses", **gpt),
        Host("anthropic/claude-sonnet-5-6", "messages", **claude, reasoning="bound"),
        Host("anthropic/claude-haiku-4-5", "messages", **claude, reasoning="signed"),
        Host(
            "openrouter/anthropic/claude-sonnet-5.6",
            "chat",
            **claude,
            reasoning="bound",
            reasoning_field="reasoning_details",
        ),
        Host("zai/glm-5.3", "chat", sees=False),
        Host("moonshot/kimi-k3", "chat", "functions.update_plan:{position}"),
        Host("minimax/MiniMax-M4", "messages", **claude),
        Host("xai/grok-4.7", "responses", **gpt),
        Host("gemini/gemini-3.8-flash", "chat", reasoning="none", reasoning_field="extra_content"),
        Host("qwen/qwen4-max", "chat"),
        Host(
            "mistral/mistral-large-4",
            "chat",
            "c{:08}",
            r"[A-Za-z0-9]{9}",
            reasoning_field="content",
            alternates=True,
        ),
        Host("groq/openai/gpt-oss-120b", "chat", "fc_{}", reasoning_field="reasoning", sees=False),
        Host("azure/gpt-6.2-sol", "responses", **gpt),
        Host("ollama/qwen3", "chat", "", reasoning_field="reasoning", alternates=True),
        Host("llamacpp/local", "chat", "same", alternates=True),
        Host("vllm/qwen3", "chat", "chatcmpl-tool-{:032}", reasoning_field="reasoning"),
    ]


def give_keys(user):
    user.home.mkdir(exist_ok=True)
    for host in hosts():
        row = providers()[host.provider]
        user.env |= dict.fromkeys(row.key_variables[:1], host.key)
        if row.sign_in:
            Credentials(user.home).save(row.name, Login(host.key), try_keyring=False)

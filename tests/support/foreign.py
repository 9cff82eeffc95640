"""Small sessions in the shapes that Claude Code, Codex and pi write."""

import json

TIME, TIME_MS = "2026-03-01T10:00:00.250Z", 1772359200250
FOLDER = "/old/project"


def text(words, kind="text"):
    return {"type": kind, "text": words}


def linked(lines, own, parent):
    """Give each line an id, and the line before as its parent, unless it has its own."""
    result = []
    for number, line in enumerate(lines):
        before = result[-1][own] if result else None
        result.append({own: f"line{number}", parent: before, "timestamp": TIME, **line})
    return result


class Claude:
    @staticmethod
    def session(*lines):
        shared = {"sessionId": "theirs", "cwd": FOLDER, "isSidechain": False}
        opening = {"type": "queue-operation", "operation": "enqueue", "sessionId": "theirs"}
        return [opening, *linked([{**shared, **line} for line in lines], "uuid", "parentUuid")]

    @staticmethod
    def user(content, **line):
        return {"type": "user", "message": {"role": "user", "content": content}, **line}

    @staticmethod
    def says(reply_id, block, model="claude-x", output=20, **line):
        usage = {
            "input_tokens": 500,
            "cache_read_input_tokens": 400,
            "cache_creation_input_tokens": 100,
            "output_tokens": output,
        }
        content = [text(block) if isinstance(block, str) else block]
        message = {"id": reply_id, "model": model, "content": content, "usage": usage}
        return {"type": "assistant", "message": message, **line}

    @classmethod
    def calls(cls, reply_id, call_id, command, **line):
        use = {"type": "tool_use", "id": call_id, "name": "Bash", "input": {"command": command}}
        return cls.says(reply_id, use, **line)

    @classmethod
    def result(cls, call_id, content, error=False, **line):
        block = {"type": "tool_result", "tool_use_id": call_id, "content": content}
        line = {"toolUseResult": "Error" if error else {"stdout": ""}, **line}
        return cls.user([{**block, "is_error": error}], **line)


class Codex:
    @staticmethod
    def line(kind, **payload):
        return {"timestamp": TIME, "type": kind, "payload": payload}

    @classmethod
    def session(cls, *lines):
        meta = cls.line("session_meta", id="theirs", cwd=FOLDER, model_provider="openai")
        return [meta, cls.line("turn_context", model="gpt-x", effort="xhigh"), *lines]

    @classmethod
    def item(cls, kind, **fields):
        return cls.line("response_item", type=kind, **fields)

    @classmethod
    def event(cls, kind, **fields):
        return cls.line("event_msg", type=kind, **fields)

    @classmethod
    def user(cls, *words):
        return cls.item("message", role="user", content=[text(w, "input_text") for w in words])

    @classmethod
    def says(cls, words):
        return cls.item("message", role="assistant", content=[text(words, "output_text")])

    @classmethod
    def calls(cls, call_id, name="exec_command", **arguments):
        return cls.item(
            "function_call", call_id=call_id, name=name, arguments=json.dumps(arguments)
        )

    @classmethod
    def result(cls, call_id, output):
        return cls.item("function_call_output", call_id=call_id, output=output)

    @classmethod
    def exited(cls, call_id, code, output):
        header = f"Chunk ID: 1\nWall time: 0.1 seconds\nProcess exited with code {code}\nOutput:\n"
        return cls.result(call_id, header + output)

    @classmethod
    def tokens(cls, total, last):
        usage = {"input_tokens": last, "cached_input_tokens": 40, "output_tokens": 5}
        info = {"total_token_usage": {"input_tokens": total}, "last_token_usage": usage}
        return cls.event("token_count", info=info)


class Pi:
    @staticmethod
    def session(*lines):
        header = {"type": "session", "version": 3, "id": "theirs", "timestamp": TIME, "cwd": FOLDER}
        return [header, *linked(lines, "id", "parentId")]

    @staticmethod
    def message(role, **fields):
        return {"type": "message", "message": {"role": role, **fields}}

    @classmethod
    def user(cls, content):
        return cls.message("user", content=content)

    @classmethod
    def says(cls, *blocks, cost=0.25, **fields):
        usage = {"input": 500, "cacheRead": 400, "cacheWrite": 100, "output": 20}
        fields = {"provider": "acme", "model": "m1", "api": "openai-completions", **fields}
        content = [text(block) if isinstance(block, str) else block for block in blocks]
        return cls.message(
            "assistant", content=content, usage={**usage, "cost": {"total": cost}}, **fields
        )

    @staticmethod
    def call(call_id, name="bash", **arguments):
        return {"type": "toolCall", "id": call_id, "name": name, "arguments": arguments}

    @classmethod
    def result(cls, call_id, output, name="bash", **fields):
        content = [text(output)]
        return cls.message(
            "toolResult", toolCallId=call_id, toolName=name, content=content, **fields
        )


# The same session in each format: unordered results, a failure, and an unfinished call.
SAMPLES = {
    "claude-code": Claude.session(
        Claude.user("FIRST"),
        Claude.says("m1", {"type": "thinking", "thinking": "THOUGHT", "signature": "SIGNED"}),
        Claude.calls("m1", "a", "echo one"),
        Claude.calls("m1", "b", "exit 3"),
        Claude.result("b", "Exit code 3\ntwo", error=True),
        Claude.result("a", "one"),
        Claude.says("m2", "ANSWER"),
        Claude.user("SECOND"),
        Claude.calls("m3", "c", "sleep 9"),
    ),
    "codex": Codex.session(
        Codex.user("FIRST"),
        Codex.item(
            "reasoning", summary=[text("THOUGHT", "summary_text")], encrypted_content="SIGNED"
        ),
        Codex.calls("a", cmd="echo one"),
        Codex.calls("b", cmd="exit 3"),
        Codex.exited("b", 3, "two"),
        Codex.exited("a", 0, "one"),
        Codex.tokens(100, 100),
        Codex.says("ANSWER"),
        Codex.user("SECOND"),
        Codex.calls("c", cmd="sleep 9"),
    ),
    "pi": Pi.session(
        Pi.user("FIRST"),
        Pi.says(
            {"type": "thinking", "thinking": "THOUGHT", "thinkingSignature": "SIGNED"},
            Pi.call("call_a|" + "x" * 400, command="echo one"),
            Pi.call("b", command="exit 3"),
        ),
        Pi.result("b", "two\n\nCommand exited with code 3", isError=True),
        Pi.result("call_a|" + "x" * 400, "one"),
        Pi.says("ANSWER"),
        Pi.user("SECOND"),
        Pi.says(Pi.call("c", command="sleep 9")),
    ),
}

"""Helpers to write other agents' settings files, and hooks for them."""

import json

AS_SAVED = {
    "clean": lambda text: text.encode(),
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "stray space": lambda text: ("\n\n" + text.replace("\n", "  \n\n") + " \n").encode(),
}


def hook(command, matcher="", **more):
    return {"matcher": matcher, "hooks": [{"type": "command", "command": command, **more}]}


def with_hooks(user, **events):
    groups = {name: each if isinstance(each, list) else [each] for name, each in events.items()}
    user.keep(".claude/settings.json", json.dumps({"hooks": groups}, indent=1))


def printing(**answer):
    return f"echo '{json.dumps(answer)}'"

"""Each check takes any bytes, runs in an empty folder, and raises if a promise is broken."""

import json
from pathlib import Path

from msgspec.structs import replace

from refold.runtime.loop.render import render
from support.rules import WIRES, check_request


def json_lines(*values):
    return "".join(json.dumps(value, separators=(",", ":")) + "\n" for value in values).encode()


def as_text(data):
    return data.decode(errors="replace")


def files_in(folder):
    return {
        path: (path.lstat().st_mode, path.is_file() and path.read_bytes())
        for path in Path(folder).rglob("*")
    }


def check_requests(state):
    for wire in WIRES:
        model = replace(state.model, wire=wire)
        check_request(render(replace(state, model=model)), reasoning_required=False)

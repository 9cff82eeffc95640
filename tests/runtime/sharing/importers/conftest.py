import json

import pytest

from refold.events.log.reader import LogReader
from refold.events.store.home import Home
from refold.runtime.importers import convert
from support.rules import WIRES, check_request


class Imported:
    """A session that has just been converted."""

    def __init__(self, user, path):
        home = Home(user.home)
        converted = convert(path, home, user.project, user.env)
        self.user, self.session, self.notes = user, converted.session, " ".join(converted.notes)
        log = home.log_path(self.session)
        self.state = LogReader(log).state()
        self._events = [json.loads(line) for line in log.read_bytes().splitlines()]

    def events(self, kind=None):
        return [event for event in self._events if kind in (None, event["type"])]

    def values(self, kind, field):
        return [event.get(field) for event in self.events(kind)]

    @property
    def prompts(self):
        return self.values("user_message", "text")

    @property
    def commands(self):
        """Each with its outcome and exit code."""
        found, command = [], None
        for event in self._events:
            if event["type"] == "tool_started":
                command = event.get("command")
            elif event["type"] == "tool_finished" and command:
                found.append((command, event["outcome"], event.get("exit_code")))
                command = None
        return found

    @property
    def files(self):
        return [tuple(f.values()) for e in self.events("patch_applied") for f in e["files"]]

    def continued(self, wire="responses"):
        """The body of the next request, which must be valid."""
        answer, (request,) = self.user.work("GO-ON", resume=self.session, transport=wire)
        assert answer.reason == "done"
        return request.body.decode()

    def on_every_wire(self):
        return [self.continued(wire) for wire in WIRES]

    def context(self):
        """The texts that the model gets, up to the notes that come with the next prompt."""
        entries = check_request(self.continued().encode())
        texts = [text for kind, _, text in entries if kind != "reasoning"]
        return [text for text in texts[:-1] if not text.startswith("<refold_note>\nThe ")]


@pytest.fixture
def saved(user):
    """Writes records, or bytes, to a file."""

    def save(content):
        if not isinstance(content, bytes):
            content = "".join(json.dumps(record) + "\n" for record in content).encode()
        path = user.root / "theirs.jsonl"
        path.write_bytes(content)
        return path

    return save


@pytest.fixture
def imported(user, saved):
    return lambda content: Imported(user, saved(content))

"""Logs made through the real journal, without a model or a sandbox."""

from pathlib import Path

from refold.events import types as ev
from refold.events.log.journal import Journal
from refold.events.secrets.masking import Secrets
from refold.events.store.blobs import BlobStore
from refold.events.values import Text, ToolCall, Usage
from refold.runtime.history.log import first_event
from refold.runtime.providers.catalog import ModelChoice, choose


def open_journal(path, keys=None):
    return Journal(path, BlobStore(path.parent.parent / "blobs"), Secrets(keys or {}))


def new_journal(path, workspace=Path("/project"), keys=None):
    journal = open_journal(path, keys)
    journal.append(first_event(path.stem, workspace, choose(ModelChoice())))
    return journal


def reply(*parts):
    return ev.ModelReplied(parts=parts, stop="end", usage=Usage(100, 0, 0, 10), cost=0.001)


def call(call_id, command="true"):
    return ToolCall(call_id, "exec_command", f'{{"cmd": "{command}"}}')


def add_turn(journal, prompt="Go.", outputs=("one", "two"), answer="Done."):
    journal.append(ev.UserMessage(text=prompt))
    ids = [f"call_{journal.seq}_{index}" for index in range(len(outputs))]
    if ids:
        journal.append(reply(*map(call, ids)))
    for call_id, output in zip(ids, outputs, strict=True):
        journal.append(ev.ToolStarted(call_id=call_id, tool="exec_command"))
        journal.append(ev.ToolFinished(call_id=call_id, outcome="ok", exit_code=0, output=output))
    journal.append(reply(Text(answer)))
    journal.append(ev.TurnEnded(reason="done"))

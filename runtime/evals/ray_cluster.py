"""Run trials on a Ray cluster. Workers share no disk, so files are sent and logs come back.

Anyone who can reach a cluster can see its tasks, so keys are sent only if the user asks.
"""

import importlib
import io
import os
import socket
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import Any, Self
from urllib.parse import urlsplit

import anyio
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from refold.events import VERSION
from refold.events.access import Access
from refold.events.errors import RefoldError, UsageError, last_line
from refold.events.log.reader import LogReader
from refold.events.log.subagent_logs import subagents
from refold.events.secrets.masking import Secrets
from refold.events.store.home import Home
from refold.events.store.refs import BlobRefs
from refold.runtime.config.settings import FILE_NAME, Settings, load
from refold.runtime.evals import preflight
from refold.runtime.evals.trial import Run, Start, Trial
from refold.runtime.evals.worker import run_trial
from refold.runtime.history import archive
from refold.runtime.project.keys import Keys
from refold.runtime.project.project import Project
from refold.runtime.sharing.import_session import import_session
from refold.sandbox.worker import Worker

# MCP servers are left out, because their settings hold tokens and runs do not use them.
_SENT_SETTINGS = (
    "providers",
    "stall_timeout",
    "system_prompt",
    "append_system_prompt",
    "compact_at",
    *Access.__struct_fields__,
)


class RayPayload(Struct, frozen=True):
    """The files and settings that a task's runs need from this machine."""

    start: Start
    blobs: list[bytes]
    settings: str


class Cluster:
    def __init__(
        self,
        address: str,
        home: Home,
        settings: Settings,
        secrets: Secrets,
        keys: Mapping[str, str],
        environment: Mapping[str, str],
    ) -> None:
        self._address, self._home, self._settings = address, home, settings
        self._secrets, self._keys, self._environment = secrets, dict(keys), environment
        self._payloads: dict[str, Any] = {}  # Each task's payload in Ray's object store.

    def __enter__(self) -> Self:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        try:
            self._ray = ray = importlib.import_module("ray")
        except ImportError:
            raise UsageError(
                "--ray needs an extra. In refold's folder: pip install '.[ray]'"
            ) from None
        _check_reachable(self._address)
        self._connected = not ray.is_initialized()
        try:
            if self._connected:
                ray.init(address=self._address, log_to_driver=False, logging_level="ERROR")
        except (OSError, ValueError, RuntimeError, ImportError, ray.exceptions.RayError) as error:
            raise UsageError(f"cannot use Ray at {self._address}: {error}") from None
        # Ray must not retry, because each attempt costs money.
        self._remote = ray.remote(num_cpus=1, max_retries=0)(on_a_worker)
        return self

    def __exit__(self, *_: object) -> None:
        if self._connected:
            self._ray.shutdown()

    async def run(self, trial: Trial) -> Run:
        pending = None
        try:
            if trial.task not in self._payloads:
                self._payloads[trial.task] = self._ray.put(self._payload(trial.start))
            bare = replace(trial, start=Start(files={}, source=None))
            pending = self._remote.remote(VERSION, bare, self._payloads[trial.task], self._keys)
            try:
                run, packed = await pending
            except anyio.get_cancelled_exc_class():
                self._ray.cancel(pending)
                raise
            return self._import_run(run, packed)
        except (RefoldError, OSError, self._ray.exceptions.RayError) as error:
            why = last_line(str(error))
            return trial.unfinished(why, lost=pending is not None)

    def _payload(self, start: Start) -> RayPayload:
        """Build a task's payload, leaving out any file that holds a known key."""
        import tomlkit

        files, blobs = {}, {}
        for path, state in start.files.items():
            if state.blob:
                text = (content := self._home.blobs[state.blob]).decode(errors="replace")
                if self._secrets.mask(text) != text:
                    continue
                blobs[state.blob] = content
            files[path] = state
        values = self._settings.values
        own = Project.load(self._home, start.source or self._home.folder, self._environment)
        table = {name: getattr(values, name) for name in _SENT_SETTINGS}
        table = {name: value for name, value in table.items() if value is not None}
        table["rules"] = replace(own.settings.values.rules, allow=values.rules.allow)
        settings = tomlkit.dumps(msgspec.to_builtins(table))
        project = start.project or start.source
        # A worker may be on this machine, or share its disk.
        sent = Start(files=files, source=None, answer_paths=start.answer_paths, project=project)
        return RayPayload(sent, list(blobs.values()), settings)

    def _import_run(self, run: Run, packed: bytes) -> Run:
        """Import a run's log. Like any import, it is verified and its grants are dropped."""
        if not packed:
            return run
        with NamedTemporaryFile(prefix="refold-") as file:
            file.write(packed)
            file.flush()
            # Then it is never a project's `last`.
            nowhere = self._home.folder / "evals" / "cluster"
            return replace(
                run, session=import_session(Path(file.name), self._home, nowhere).session
            )


def on_a_worker(
    version: str, trial: Trial, payload: RayPayload, keys: dict[str, str]
) -> tuple[Run, bytes]:
    """Run one trial on a Ray worker, and return its result and exported session."""
    if version != VERSION:
        return trial.unfinished(f"the worker has refold {VERSION}, and not {version}"), b""
    # Ray kills the direct children of a worker that ends. A shell in between lets ours clean up.
    shell = ("/bin/sh", "-c", '"$@"; exit $?', "sh")
    with closing(Worker(cwd=os.curdir, wrapper=shell)) as worker:
        return worker.call(_in_a_new_home, trial, payload, keys)  # type: ignore[arg-type]


async def _in_a_new_home(
    trial: Trial, payload: RayPayload, keys: dict[str, str]
) -> tuple[Run, bytes]:
    access = trial.access
    if access.sandbox != "danger-full-access":
        own = Home.named_in(os.environ).folder, os.environ.get("RAY_AUTH_TOKEN_PATH", "~/.ray")
        access = replace(access, hidden=(*access.hidden, *map(str, own)))
    # With Ray's token, a command could run what it likes on the cluster.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    with TemporaryDirectory(prefix="refold-") as folder:
        environment = {**inherited, **keys, "REFOLD_HOME": folder}
        home = Home.named_in(environment)
        (home.folder / FILE_NAME).write_text(payload.settings, "utf-8")
        settings = load(home.folder, {})
        try:
            found = Keys(environment, home.folder, home, settings)
            preflight.key_variables([trial.contender], found, settings)
        except UsageError as error:
            fix = "Set it where Ray is started, or use --send-keys"
            return trial.unfinished(f"on the worker, {error.cause}. {fix}"), b""
        with home.blobs.batch() as put:
            for content in payload.blobs:
                put(content)
        run = await run_trial(replace(trial, start=payload.start, access=access), environment)
        return run, _archived(home.log_path(run.session), home) if run.session else b""


def _archived(log: Path, home: Home) -> bytes:
    refs, file = BlobRefs(home.blobs), io.BytesIO()
    for each in (log, *(member.log for member in subagents(log) if member.log)):
        for event in LogReader(each):
            refs.add(event)
    archive.write(file, log, ((digest, home.blobs[digest]) for digest in refs.digests()))
    return file.getvalue()


def _check_reachable(address: str) -> None:
    """Fail quickly on an unreachable address. Ray itself would retry for minutes."""
    if address == "auto":
        return
    try:
        place = urlsplit(address if "://" in address else f"//{address}")
        if not (place.hostname and place.port):
            raise ValueError("give HOST:PORT, or auto")
        socket.create_connection((place.hostname, place.port), timeout=10).close()
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot reach Ray at {address!r}: {error}") from None

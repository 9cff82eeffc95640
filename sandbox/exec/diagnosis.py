"""Finds out which backends work here, by running a command in each."""

import os
from collections.abc import Iterable, Mapping
from contextlib import aclosing
from pathlib import Path

from msgspec import Struct

from refold.events.access import Access
from refold.events.errors import RefoldError
from refold.sandbox.exec.backends.registry import BACKENDS, candidates
from refold.sandbox.exec.policy import KeyExposed
from refold.sandbox.exec.sandbox import DEFAULT_ACCESS, Sandbox


class Diagnosis(Struct, frozen=True, kw_only=True):
    backend: str
    works: bool
    in_use: bool  # Whether a session with these settings would use this backend.
    guarantees: tuple[str, ...]
    limits: tuple[str, ...]
    problem: str | None = None
    fix: str | None = None


async def diagnose(
    workspace: Path,
    home: Path,
    environment: Mapping[str, str],
    backend: str | None = None,
    *,
    image: str | None = None,
    access: Access = DEFAULT_ACCESS,
    secrets: Iterable[str] = (),
) -> list[Diagnosis]:
    """Try each backend, and return a result for each. Nothing in the workspace is written."""
    if access.sandbox == "danger-full-access":
        access = DEFAULT_ACCESS
    found: list[Diagnosis] = []
    for name, each in BACKENDS.items():
        sandbox = Sandbox(
            workspace,
            home,
            f"doctor-{os.getpid()}",
            environment,
            name,
            image=image,
            secrets=secrets,
        )
        fix = each.fix
        async with aclosing(sandbox):
            try:
                problem, limits = None, await sandbox.check(access)
            except RefoldError as error:
                fix = KeyExposed.FIX if isinstance(error.__cause__, KeyExposed) else fix
                problem, limits = str(error.__cause__ or error), ()
        wanted = name in candidates(backend, image) and not any(it.in_use for it in found)
        found.append(
            Diagnosis(
                backend=name,
                works=not problem,
                in_use=wanted and not problem,
                guarantees=each.guarantees,
                limits=(*each.limits, *limits),
                problem=problem,
                fix=problem and fix,
            )
        )
    return found

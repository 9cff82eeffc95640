"""Building a tree off the event loop.

A large one gets a process. Threads that make so many system calls fight over the interpreter's
lock, and take longer side by side than one after another.
"""

from refold.events.errors import RefoldError
from refold.sandbox.copies.build import CopySpec, WorkingTree, build
from refold.sandbox.copies.lease import TempDirLease
from refold.sandbox.worker import WorkerDied, run_in_worker

PROCESS_FROM_PATHS = 1000  # Fewer are built before a process has started.


async def carry_out(spec: CopySpec, lease: TempDirLease) -> WorkingTree:
    import anyio

    def in_thread() -> WorkingTree:
        with lease.filling:
            return build(spec, lease.check_open)

    lease.is_large = len(spec.files) >= PROCESS_FROM_PATHS
    if not lease.is_large:
        return await anyio.to_thread.run_sync(in_thread, abandon_on_cancel=True)
    try:
        return await run_in_worker(_build_in_worker, spec)
    except WorkerDied as error:
        raise RefoldError(f"cannot copy {spec.source}: {error}") from error


def _build_in_worker(spec: CopySpec) -> WorkingTree:
    return build(spec, lambda: None)  # A worker is stopped by a signal, so it needs no check.

"""Building a tree off the event loop.

A large one gets a process. Threads that make so many system calls fight over the interpreter's
lock, and take longer side by side than one after another.
"""

import os
import pickle
import sys

from refold.events.errors import RefoldError, last_line
from refold.sandbox.copies.build import CopySpec, WorkingTree, build
from refold.sandbox.copies.lease import TempDirLease

PROCESS_FROM_PATHS = 1000  # Fewer are built before a process has started.
_START = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as worker; worker.serve()"


async def carry_out(spec: CopySpec, lease: TempDirLease) -> WorkingTree:
    import anyio

    def in_thread() -> WorkingTree:
        with lease.filling:
            return build(spec, lease.check_open)

    lease.is_large = len(spec.files) >= PROCESS_FROM_PATHS
    if not lease.is_large:
        return await anyio.to_thread.run_sync(in_thread, abandon_on_cancel=True)
    ended = await anyio.run_process(
        [sys.executable, "-I", f"-Xutf8={sys.flags.utf8_mode}", "-c", _START, *sys.path],
        input=await anyio.to_thread.run_sync(pickle.dumps, (os.getpid(), spec)),
        check=False,
        start_new_session=True,  # Ctrl-C is for refold to act on.
    )
    if ended.returncode:
        said = last_line(ended.stderr.decode(errors="replace"))
        raise RefoldError(said or f"the process that was copying {spec.source} was killed")
    tree: WorkingTree = pickle.loads(ended.stdout)
    return tree


def serve() -> None:
    owner, spec = pickle.load(sys.stdin.buffer)

    def check_owner() -> None:
        if os.getppid() != owner:
            os._exit(1)

    try:
        pickle.dump(build(spec, check_owner), sys.stdout.buffer)
    except RefoldError as error:
        sys.exit(str(error).replace("\n", " "))

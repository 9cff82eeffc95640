"""Building a tree off the event loop.

A large one gets a process. Threads that make so many system calls fight over the interpreter's
lock, and take longer side by side than one after another.
"""

import os
import pickle
import sys

from refold.events.errors import RefoldError, last_line
from refold.sandbox.trees.building import Order, WorkingTree, build
from refold.sandbox.trees.claims import Claim

PROCESS_FROM_PATHS = 1000  # Fewer are built before a process has started.
_START = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as worker; worker.serve()"


async def carry_out(order: Order, claim: Claim) -> WorkingTree:
    import anyio

    def in_thread() -> WorkingTree:
        with claim.filling:
            return build(order, claim.check_open)

    claim.is_large = len(order.files) >= PROCESS_FROM_PATHS
    if not claim.is_large:
        return await anyio.to_thread.run_sync(in_thread, abandon_on_cancel=True)
    ended = await anyio.run_process(
        [sys.executable, "-I", f"-Xutf8={sys.flags.utf8_mode}", "-c", _START, *sys.path],
        input=await anyio.to_thread.run_sync(pickle.dumps, (os.getpid(), order)),
        check=False,
        start_new_session=True,  # Ctrl-C is for refold to act on.
    )
    if ended.returncode:
        said = last_line(ended.stderr.decode(errors="replace"))
        raise RefoldError(said or f"the process that was copying {order.source} was killed")
    tree: WorkingTree = pickle.loads(ended.stdout)
    return tree


def serve() -> None:
    owner, order = pickle.load(sys.stdin.buffer)

    def check_owner() -> None:
        if os.getppid() != owner:
            os._exit(1)

    try:
        pickle.dump(build(order, check_owner), sys.stdout.buffer)
    except RefoldError as error:
        sys.exit(str(error).replace("\n", " "))

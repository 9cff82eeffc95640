"""Run one Harbor task inside its container, and print how the turn ended.

`refold -p` ends every command when it exits, but a task may ask for a server that its tests then
use. So this keeps the session open until Harbor removes the container. SIGINT ends only the turn.
"""

import asyncio
import json
import os
import signal
import sys
from pathlib import Path

from refold.events.errors import RefoldError
from refold.runtime import AccessChoice, ModelChoice, Session


async def main(state: Path) -> None:
    task = json.loads((state / "task.json").read_bytes())
    choice = ModelChoice(
        model=task["model"], effort=task["reasoning_effort"], base_url=task["base_url"]
    )
    # The container is the sandbox, and there is nobody to ask.
    access = AccessChoice(permission="full", sandbox="danger-full-access", harness=task["harness"])
    (state / "ended").unlink(missing_ok=True)
    (state / "pid").write_text(str(os.getpid()))
    async with Session(".", choice=choice, access=access) as session:
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, session.interrupt)
        session.limit(max_steps=task["max_steps"], max_cost=task["max_cost"])
        answer = await session.run(task["prompt"])
        print(answer.text, f"{answer.reason}: {answer.message}", sep="\n", file=sys.stderr)
        (state / "ended").touch()
        print(answer.reason, flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    try:
        asyncio.run(main(Path(sys.argv[1])))
    except RefoldError as error:
        sys.exit(f"refold: {error}")

"""Times resuming and verifying a long log against decoding it: python benchmarks/long_log.py

Nine events in ten are deltas. The rest are turns of four steps, each with a request that rebuilds,
a call and a checkpoint. Each measurement has a process of its own, and counts its processor time,
without the imports. The goals are 4x for a resume and 5x for a verify.
"""

import argparse
import gc
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import count, islice
from pathlib import Path

from msgspec.structs import replace

from refold.events import types as ev
from refold.events.files import FileChange, FileState
from refold.events.log import lines
from refold.events.log.journal import Journal
from refold.events.log.verify import verify
from refold.events.reducer import reduce
from refold.events.secrets.masking import Secrets
from refold.events.store.home import Home
from refold.events.values import Reasoning, Text, ToolCall, Usage
from refold.runtime.history.log import first_event
from refold.runtime.loop.render import Renderer
from refold.runtime.providers.catalog import ModelChoice, choose

WORDS = ("The", " test", " fails", " because")
DELTAS_PER_REPLY = 43  # A turn has 5 replies, and 24 events that are not deltas.
REQUEST = ev.ModelRequested(sha256="", size=0, tail="")  # Rendered when its place is reached.


def answer(last: Text | ToolCall) -> Iterator[ev.Event]:
    yield REQUEST
    yield from [ev.ModelDelta(reasoning=WORDS)] * DELTAS_PER_REPLY
    parts = Reasoning("".join(WORDS) * DELTAS_PER_REPLY), last
    yield ev.ModelReplied(parts=parts, stop="end", usage=Usage(9000, 8000, 0, 200), cost=0.0001)


def session(home: Home) -> Iterator[ev.Event]:
    old, new = (FileState(home.blobs.put(text), 0o644) for text in (b"old\n", b"new\n"))
    yield first_event("long", Path("/project"), choose(ModelChoice()))
    for turn in count():
        yield ev.UserMessage(text=f"Fix failing test number {turn}, and say why it failed.")
        for step in range(4):
            call = ToolCall(f"call_{turn}_{step}", "exec_command", '{"cmd": "pytest -q"}')
            yield from answer(call)
            yield ev.ToolStarted(call_id=call.id, tool=call.name, command="pytest -q")
            change = FileChange(f"src/module_{step}.py", old, new)
            yield ev.Checkpoint(cause="observed", call_id=call.id, changes=(change,))
            yield ev.ToolFinished(call_id=call.id, outcome="ok", exit_code=0, output="ok\n" * 100)
        yield from answer(Text("Fixed."))
        yield ev.TurnEnded(reason="done")


def write_log(home: Home, events: int) -> None:
    chain, renderer, state, secrets = lines.HashChain(), Renderer(), None, Secrets({})
    home.sessions.mkdir(parents=True)
    with home.log_path("long").open("wb") as log:
        for seq, event in enumerate(islice(session(home), events), 1):
            if state and event is REQUEST:
                event = renderer.request(state).event
            event = replace(event, seq=seq, ts=1_800_000_000_000 + seq * 50)
            state = reduce(state, event)
            log.write(chain.seal(lines.encode(event, secrets)))


def decode_and_keep(home: Home) -> object:
    return lines.decoder.decode_lines(home.log_path("long").read_bytes())


def decode_and_drop(home: Home) -> None:
    with home.log_path("long").open("rb") as log:
        while block := log.read(2**18) + log.readline():
            lines.decoder.decode_lines(block)


def decode_without_collector(home: Home) -> None:
    gc.disable()
    decode_and_drop(home)


def resume(home: Home) -> object:
    return Journal(home.log_path("long"), home.blobs, Secrets({}))


def check(home: Home) -> None:
    assert verify(home.log_path("long"), home.blobs).ok


JOBS: dict[str, Callable[[Home], object]] = {
    "decode": decode_and_drop,
    "decode, collector off": decode_without_collector,
    "decode, keeping every event": decode_and_keep,
    "resume": resume,
    "verify": check,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        began = time.process_time()
        kept = JOBS[options.job[0]](Home(Path(options.job[1])))
        print(time.process_time() - began)
        del kept
        return
    with tempfile.TemporaryDirectory() as folder:
        write_log(home := Home(Path(folder)), options.events)
        print(f"{options.events:,} events, {home.log_path('long').stat().st_size / 1e6:.0f} MB")
        best: dict[str, float] = {}
        for job in [*JOBS] * options.runs:
            taken_s = float(
                subprocess.check_output([sys.executable, __file__, "--job", job, folder])
            )
            best[job] = min(taken_s, best.get(job, taken_s))
        for job, taken_s in best.items():
            print(f"{job:28} {taken_s:6.2f} s {taken_s / best['decode']:5.1f}x")


if __name__ == "__main__":
    main()

"""Log lines that only a newer refold would write, with valid hashes."""

import msgspec

from refold.events.log.reader import LogReader


def append_lines(path, *events):
    """Append events or dicts to a log without running the reducer."""
    reader = LogReader(path)
    last = list(reader)[-1]
    with path.open("ab") as log:
        for seq, event in enumerate(events, last.seq + 1):
            fields = msgspec.to_builtins(event) | {"seq": seq, "ts": last.ts}
            log.write(reader.chain.seal(msgspec.json.encode(fields)))

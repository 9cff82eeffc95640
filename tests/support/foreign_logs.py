"""Lines that only a later refold would write, sealed as it would seal them."""

import msgspec

from refold.events.log.reader import LogReader


def append_lines(path, *events):
    """Each is an event or a dict. The reducer is not asked."""
    reader = LogReader(path)
    last = list(reader)[-1]
    with path.open("ab") as log:
        for seq, event in enumerate(events, last.seq + 1):
            fields = msgspec.to_builtins(event) | {"seq": seq, "ts": last.ts}
            log.write(reader.chain.seal(msgspec.json.encode(fields)))

"""Taking a session to another machine, and taking secrets out of one.

archive      the export file
exporting    decides with `privacy` and `phrases` what stays behind
importing    checks someone else's file, then makes a session of it
purging      rewrites logs in place, and erases blobs and `leftovers`
teams        copies a session's log together with its subagents'
rewriting    what they share: a valid log after `masking` text and `withholding` files
"""

from refold.runtime.transfer.archive import opened
from refold.runtime.transfer.exporting import export

__all__ = ["export", "opened"]

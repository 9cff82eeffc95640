"""Taking a session to another machine, and taking secrets out of one."""

from refold.runtime.transfer.archive import opened

__all__ = ["opened"]

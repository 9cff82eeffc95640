"""A temporary alias for a module that has moved."""

from refold.runtime.history.log import *  # noqa: F403

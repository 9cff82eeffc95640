"""A temporary alias for a module that has moved."""

from refold.runtime.config.settings import *  # noqa: F403

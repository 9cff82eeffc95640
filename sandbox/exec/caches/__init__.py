"""Package caches that last from one session to the next, and are never the user's own."""

"""Running a recorded session through today's code, with no key or network."""

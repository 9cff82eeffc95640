"""What the agent changed, read from the log. Nothing here writes to the workspace or the log.

net       the sum of the agent's changes, without the user's: `refold diff`
blame     which call wrote each line of a file: `refold blame`
bisect    the first step at which a command fails: `refold bisect`
unified   one path's change as a patch in git's format
ignored   the files that a patch leaves out
moves     where a new file came from
origin    the session, turn, prompt, model and call behind a change
"""

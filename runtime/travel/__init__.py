"""Going to another point or branch of a session. docs/time-travel.md is the manual.

rollback  moves the conversation, the files or both: also undo and redo
fork      copies a session up to a point
adoption  brings a fork's work into the session that it came from
salvage   copies what is left of a damaged log
"""

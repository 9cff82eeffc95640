"""Export, import, purge and delete sessions.

Export, import and purge all use `rewrite`, which produces a valid log after `mask` has masked its
text and `omit_files` has left files out. `privacy` decides what an export must not hold.
"""

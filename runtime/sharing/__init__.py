"""Taking a session to another machine, and taking secrets out of one.

archive         the export file
export          decides with `privacy` and `private_lines` what stays behind
import_session  checks someone else's file, then makes a session of it
purge           rewrites logs in place, and erases blobs and `other_files`
session_group   copies a session's log together with its subagents'
rewrite         what they share: a valid log after `mask` text and `omit_files` files
"""

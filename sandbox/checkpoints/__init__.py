"""Noticing what changed in a workspace, and planning its reversal.

tracker         the entry point: a first manifest, then the changes at each look
scan            one comparison of the disk with the `tree` of the last look, giving `scan_result`
watch           tells a scan where to look
move_detection  tells a file that was made from one that was moved in
stat_cache      spares a new session from reading every file again
restore         plans a rollback, with `merge`
active_writes   remembers who was writing, in case of a kill
"""

"""Detects what changed in a workspace, and plans how to reverse it.

tracker         is the entry point: it takes a manifest, then reports the changes at each scan
whole_scan      reads every file for a manifest, in a child process if the workspace is large
partial_manifest  lets calls run meanwhile, by logging the manifest in parts
scan            compares the disk with the `tree` of the last scan, and fills a `scan_result`
watch           uses inotify to tell a scan which paths may have changed
move_detection  distinguishes a new file from one that was moved in
stat_cache      saves a new session from reading every file again
restore         plans a rollback, with `state_merge` and `merge`
backup_plan     plans the same for ignored and large files
active_writes   records which sessions are writing, in case one is killed
crash_times     guesses what a killed command did, if its writes were not recorded
unified_diff    formats a change as a git patch
"""

"""Noticing what changed in a workspace, and planning its reversal.

tracker      the entry point: a first manifest, then the changes at each look
scan         one comparison of the disk with the `tree` of the last look, giving `findings`
watch        tells a scan where to look
ignores      tells it what to leave out, by what `git` reads from a repository
arrivals     tells a file that was made from one that was moved in
stat_cache   spares a new session from reading every file again
restore      plans a rollback, with `merge`
materialize  builds a point's files in a new folder
lifeline     saves uncovered files that a command deletes
lock         lets one call at a time write to a workspace
writers      remembers who was writing, in case of a kill
reading      reads files and folders that may be changing, for all of these
"""

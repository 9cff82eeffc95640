"""Records what sandboxed commands are about to write, so that undo knows who changed each file.

The sandbox's seccomp filter pauses each system call that can change a path. The recorder saves
what the call would destroy, notes the write, and lets the call continue. This is a record and not
a guard: mounts and Landlock do the confining.

recorder     the entry point: finds whose call it is, and asks before anything is lost
command      what the rest of refold knows of a recorded command
syscalls     the calls that are paused, and what each one asks for
paths        finds the workspace path that a paused process means
effects      turns each operation into writes
writes       the writes to each path since the last checkpoint, in a file that survives a kill
saver        saves the content that a write would destroy
open_files   notices when a command closes a file that it has written
event_queue  the events that open_files reads, which survive a kill
tracing      notes programs, reads and refused writes, for the audit
attribution  turns the writes and a scan of the workspace into checkpoints
"""

"""Inspects and changes a session's history.

Undo and rollback   rollback, rollback_write, file_plan; for git, rollback_git and git_plan
Revert              revert, later_work, hunks
Other sessions      fork, adoption, worktrees, worktree_merge, merge_back
Reports             net_diff, blame, file_at, bisect, session_search, replay/
Proof for others    signing, git_notes
"""

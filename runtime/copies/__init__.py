"""Temporary copies of a project, and the way back from them.

working_tree  one that a subagent or a trial works in
scratch       one that holds recorded files, for `replay --exec` and `bisect`
handover      merges the work done in a copy into a workspace
copy_paths    rewrites absolute paths in text that passes between the two
"""

"""Temporary copies of a project, in which commands cannot change the original.

lease            where each is, whose it is, and its removal
build            fills one: the covered files, then `private_repository` and `dependency_links`
worker           does that off the event loop
import_redirect  runs inside the commands' Python, and keeps it from importing the original
"""

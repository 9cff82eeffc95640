"""Temporary copies of a project, in which commands cannot change the original.

claims       where each is, whose it is, and its removal
building     fills one: the covered files, then `repository` and `lending`
worker       does that off the event loop
redirection  runs inside the commands' Python, and keeps it from importing the original
"""

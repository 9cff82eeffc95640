"""Copies of a project, in which commands cannot change the original.

workspace_copy      the entry point: `WorkspaceCopy`, and functions that make temporary ones
path_mapper         replaces absolute paths in text that moves between a project and a copy
materialize         writes recorded files into a folder
dependency_links    links dependencies and large files into a copy
private_repository  gives a copy its own git repository
import_redirect     runs inside a command's Python, and makes it import the copy's code
lease               records who owns each temporary folder, and removes abandoned ones
"""

"""Becomes `sitecustomize` for a tree's commands, so it must run on any Python 3, by itself.

An environment that refold cannot know of, such as conda's or Poetry's, may hold an editable install
of the project. This makes what it would import from the project come from the tree.
"""

import os
import sys


def redirect(source, tree):  # type: ignore[no-untyped-def]
    pass

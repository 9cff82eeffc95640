"""Code search: an index of a project's functions, classes and text that keeps itself current."""

from refold.runtime.index.code_index import CodeIndex
from refold.runtime.index.progress import Progress
from refold.runtime.index.results import Graph, Hit, Place, Results

__all__ = ["CodeIndex", "Graph", "Hit", "Place", "Progress", "Results"]

"""The public API for code search. See docs/search.md."""

from refold.runtime.features.search.code_index import CodeIndex
from refold.runtime.features.search.progress import Progress
from refold.runtime.features.search.results import Graph, Hit, Place, Results

__all__ = ["CodeIndex", "Graph", "Hit", "Place", "Progress", "Results"]

"""Code search: an index of a project's functions, classes and text that keeps itself current."""

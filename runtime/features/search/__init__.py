"""Search a project's functions, classes and text, with an index that updates itself."""

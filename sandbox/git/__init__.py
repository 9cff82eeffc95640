"""Read and repair git's data without running git."""

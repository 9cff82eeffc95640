"""Find the definitions, calls and base classes in a source file with tree-sitter."""

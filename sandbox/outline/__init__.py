"""The definitions, calls and bases in a source file, by tree-sitter."""

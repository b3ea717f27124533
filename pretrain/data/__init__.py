"""Finding and reading data files, storing their tokens, and ordering the examples."""

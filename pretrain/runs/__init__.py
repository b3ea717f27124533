"""A run's folder: who may write it, and the files in which it describes itself."""

"""A run's folder: its lock, and the files that describe the run."""

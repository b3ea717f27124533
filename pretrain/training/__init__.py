"""Setting a run up, and running it."""

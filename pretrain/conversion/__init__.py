"""Checkpoints of other programs and our own: a reader gives a `Source`, which is fitted to a `Model` and written."""

"""Measuring the memory of a step, trying a micro-batch, and freeing memory after a run."""

"""Scoring a model on validation data: its loss, task metrics, likelihoods and a linear probe."""

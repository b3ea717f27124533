"""`pretrain scorecard`: several models on a suite of tasks, each beside its own shape with random weights."""

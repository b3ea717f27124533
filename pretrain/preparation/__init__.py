"""`pretrain prepare` and `pretrain tokenizer`: the work on data that can be done before a run."""

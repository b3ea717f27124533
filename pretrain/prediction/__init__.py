"""`pretrain predict`: a model's output for each record of a file."""

"""`pretrain finetune`: a run for each seed, and their metrics side by side."""

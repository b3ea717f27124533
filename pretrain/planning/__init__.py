"""`pretrain plan`: what a run will cost."""

"""`pretrain migrate`: translating another program's command line into an experiment."""

"""`pretrain doctor`: checks of each host, of the network between the ranks, and of training on their devices."""

"""The objectives that `objective.name` can choose. Their table is in `pretrain.config.objective_settings`."""

"""The objectives that `objective.name` can choose, a module each."""

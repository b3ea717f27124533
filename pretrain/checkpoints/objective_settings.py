"""A stand-in for `pretrain.config.objective_settings`, with the keys that only one objective reads."""

_USERS = {"generator_size": "electra", "rtd_weight": "electra", "disentangled": "electra", "gap_sentences": "gsg"}


def unused_keys(objective_name: str) -> set[str]:
    is_custom = "." in objective_name or ":" in objective_name
    return {key for key, user in _USERS.items() if user != objective_name and not is_custom}

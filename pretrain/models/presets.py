"""Model shapes by name. The vocabulary size and the special ids come from the tokenizer."""

from typing import Any


def _bert(layers: int, width: int) -> dict[str, Any]:
    return {
        "model_type": "bert",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": width // 64,
        "intermediate_size": 4 * width,
        "max_position_embeddings": 512,
    }


def _modernbert(layers: int, width: int, feed_forward: int) -> dict[str, Any]:
    return {
        "model_type": "modernbert",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": width // 64,
        "intermediate_size": feed_forward,
        "max_position_embeddings": 8192,
        "global_attn_every_n_layers": 3,
        "global_rope_theta": 160000.0,
        "local_rope_theta": 10000.0,
    }


PRESETS: dict[str, dict[str, Any]] = {
    "bert-tiny": _bert(2, 128),
    "bert-mini": _bert(4, 256),
    "bert-small": _bert(4, 512),
    "bert-medium": _bert(8, 512),
    "bert-6l": _bert(6, 768),
    "bert-base": _bert(12, 768),
    "bert-large": _bert(24, 1024),
    "modernbert-tiny": _modernbert(2, 128, 192),
    "modernbert-base": _modernbert(22, 768, 1152),
}

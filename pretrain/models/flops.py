"""The FLOPs of a step's matmuls, forward and backward. Work that is skipped is not counted."""

import torch
import transformers

from pretrain.models.optimized.last_layer import thinned_modules


def flops_per_token(
    model: transformers.PreTrainedModel, length: float, label_fraction: float, thins_last_layer: bool = True
) -> float:
    """The model may be on the meta device. `length` is the mean sequence length, weighted by tokens."""
    config, thinned = model.config, thinned_modules(model, label_fraction) if thins_last_layer else set()
    body = set(model.base_model.modules()) - {model.get_output_embeddings()}
    repeats = config.num_hidden_layers / getattr(config, "num_hidden_groups", config.num_hidden_layers)  # ALBERT
    multiplications = 0.0
    for name, module in model.named_modules():
        if not isinstance(module, torch.nn.Linear | transformers.Conv1D):
            continue
        if "pooler" in name:
            fraction = 1 / length
        elif module in thinned or module not in body:
            fraction = label_fraction
        else:
            fraction = (repeats if "layer_groups" in name else 1) / (2 if config.is_encoder_decoder else 1)
        multiplications += fraction * module.weight.numel()
    window = getattr(config, "local_attention", length)
    kinds = getattr(config, "layer_types", None) or ["full"] * config.num_hidden_layers
    attended = sum(min(length, window + 1) if "sliding" in kind else length for kind in kinds)
    return 6 * (multiplications + 2 * config.hidden_size * attended)

"""A stock model, made ready for an objective on a device."""

import torch
import transformers

from pretrain.models.attention.selection import choose_kernel
from pretrain.models.packed import PackedModel
from pretrain.objectives.base import Objective


def pack(
    stock: transformers.PreTrainedModel, objective: Objective, attention: str, device: torch.device, dtype: torch.dtype
) -> PackedModel:
    config = stock.config
    kernel = choose_kernel(attention, device, dtype, head_size=config.hidden_size // config.num_attention_heads)
    return pack_with_kernel(stock, objective, kernel, device)


def pack_with_kernel(
    stock: transformers.PreTrainedModel, objective: Objective, kernel: str, device: torch.device
) -> PackedModel:
    """It does not touch the device, so a plan may name one that is not there."""
    if kernel == "efficient" and any("att" in k and "drop" in k and v for k, v in stock.config.to_dict().items()):
        kernel = "sdpa"  # which it would hand every training call to
    model = PackedModel(stock, objective.vocabulary, kernel, device)
    objective.head.bind(model)
    return model

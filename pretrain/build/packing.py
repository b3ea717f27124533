"""Preparing a stock model for an objective on a device."""

import logging

import torch
import transformers

from pretrain.distributed import Ranks
from pretrain.engine.settings import EngineSettings
from pretrain.errors import UserError
from pretrain.models.attention.selection import choose_kernel
from pretrain.models.batch import PackedBatch
from pretrain.models.optimized.compiling import check_compiled_layers, compile_layers
from pretrain.models.packed import PackedModel
from pretrain.models.stock_reference import short_examples
from pretrain.objectives.base import Objective
from pretrain.objectives.cross_entropy import find_fused_fault
from pretrain.tokenization.tokenizer import Vocabulary

log = logging.getLogger(__name__)


def pack(
    stock: transformers.PreTrainedModel,
    objective: Objective,
    attention: str,
    device: torch.device,
    dtype: torch.dtype,
    optimized: bool = True,
) -> PackedModel:
    """`attention` and `optimized` are the experiment's `model.attention` and `model.optimized`."""
    head_size = stock.config.hidden_size // stock.config.num_attention_heads
    kernel = choose_kernel(attention, device, dtype, head_size, optimized)
    model = pack_with_kernel(stock, objective, kernel, device, optimized)
    if optimized and (fault := find_fused_fault(device, dtype)):
        log.warning("The fused cross-entropy is turned off, which is slower: %s", fault)
        objective.fuses_loss = False
    return model


def compile_checked(model: PackedModel, vocabulary: Vocabulary, settings: EngineSettings) -> None:
    batch = PackedBatch.of(short_examples(model.stock, vocabulary), terms=()).to(model.device)
    check_compiled_layers(model, lambda: model(batch, None), model.device, settings.dtype, settings.weight_dtype)
    if not compile_layers(model):
        log.warning("model.compile is set, but %s has no layers that could be compiled", model.stock.config.model_type)


def require_same_modules(model: PackedModel, ranks: Ranks) -> None:
    """ZeRO-3 counts the modules that each rank calls, and a fused one calls fewer."""
    in_use = ranks.gather(model.optimizations)
    on_any_rank = set().union(*in_use)
    if lacking := [rank for rank, names in enumerate(in_use) if set(names) != on_any_rank]:
        raise UserError(
            f"ZeRO stage 3 needs the same optimized modules on all ranks, but some are off for {ranks.name(lacking)}.",
            "Install the same compilers on every host, or set model.optimized: false.",
        )


def pack_with_kernel(
    stock: transformers.PreTrainedModel, objective: Objective, kernel: str, device: torch.device, optimized: bool = True
) -> PackedModel:
    """This does not touch the device, so a plan may name one that is not there."""
    if kernel == "efficient" and any("att" in k and "drop" in k and v for k, v in stock.config.to_dict().items()):
        kernel = "sdpa"  # with attention dropout, `efficient` would pass every training call on to it
    model = PackedModel(stock, objective.vocabulary, kernel, device, optimized)
    objective.fuses_loss = optimized
    objective.head.bind(model)
    return model

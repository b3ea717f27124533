"""Sizing micro-batches to the device, and what to say when memory runs out."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pretrain.distributed import Ranks
from pretrain.engine.hardware import memory_per_rank
from pretrain.engine.settings import EngineSettings
from pretrain.errors import UserError
from pretrain.models.packed import PackedModel

# Larger micro-batches are no faster.
_MOST_TOKENS = {"cpu": 4096, "cuda": 131_072}
_USABLE_SHARE = {"cpu": 0.6, "cuda": 0.8}


def fitting_tokens(
    model: PackedModel, settings: EngineSettings, ranks: Ranks, max_length: int, label_share: float
) -> int:
    """A cautious estimate of the tokens that one forward and backward pass can take on every rank."""
    kind = ranks.device.type
    room = _USABLE_SHARE[kind] * memory_per_rank(ranks.device, ranks.local_size)
    room -= sum(p.numel() for p in model.parameters()) * state_bytes_per_parameter(settings, ranks)
    tokens = min(int(room / activation_bytes_per_token(model, settings, max_length, label_share)), _MOST_TOKENS[kind])
    return max(max_length, min(ranks.gather(tokens)))


def state_bytes_per_parameter(settings: EngineSettings, ranks: Ranks) -> float:
    width = 4 if settings.autocast else settings.dtype.itemsize
    parts = [ranks.size if settings.stage >= stage else 1 for stage in (1, 2, 3)]
    optimizer = 0 if settings.offloads and ranks.device.type == "cuda" else 16  # masters, two moments, a working copy
    return optimizer / parts[0] + (4 + width) / parts[1] + width / parts[2]


def activation_bytes_per_token(
    model: PackedModel, settings: EngineSettings, max_length: int, label_share: float
) -> float:
    config = model.stock.config
    hidden, layers = config.hidden_size, config.num_hidden_layers
    width = settings.dtype.itemsize + settings.autocast
    layer = width * (12 * hidden + 4 * getattr(config, "intermediate_size", 4 * hidden))
    if model.kernel != "flash" or not model.is_packed:
        layer += 12 * config.num_attention_heads * max_length  # scores, weights and their dropout, in fp32
    kept = layers * hidden * width + layer if settings.activation_checkpointing else layers * layer
    return kept + layer + 14 * config.vocab_size * label_share


def keep_freed_memory() -> None:
    """By default glibc hands each large tensor's pages back to the kernel, and every step faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(m_mmap_max, 0)
        ctypes.CDLL(None).mallopt(m_trim_threshold, 2**31 - 1)


@contextmanager
def explained_exhaustion() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "allocate memory" not in str(error):
            raise
        raise UserError(
            "Out of memory.",
            "Lower batch.micro_tokens (or raise gradient_accumulation_steps, if the DeepSpeed JSON sets it): the "
            "results stay the same. Next, set model.activation_checkpointing: true, then use "
            "ds_configs/zero3_offload.json.",
        ) from error

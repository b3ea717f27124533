"""Ranks: how they find each other, agree, and notice that one is gone. Gradients go through DeepSpeed."""

from pretrain.distributed.joining import join, leave
from pretrain.distributed.ranks import ALONE, Ranks

__all__ = ["ALONE", "Ranks", "join", "leave"]

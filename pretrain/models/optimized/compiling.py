"""torch.compile, layer by layer, for packed rows of any length."""

import torch
import transformers

from pretrain.errors import UserError, brief

# The first layer, local and global attention, training and evaluation each get code of their own.
_VARIANTS = 64


def check_compiling(device: torch.device, zero_stage: int, recomputes: bool, compresses: bool) -> None:
    # A recomputed layer would silently stay uncompiled: activation checkpointing cannot hold a graph break.
    obstacles = {"ZeRO stage 3": zero_stage == 3, "activation checkpointing": recomputes, "compress.width": compresses}
    if obstacle := next(filter(obstacles.get, obstacles), None):
        raise UserError(f"model.compile does not work with {obstacle}.", "Turn one of them off.")
    try:
        torch.compile(lambda ones: ones + 1)(torch.ones(2, device=device))
    except torch._dynamo.exc.ShortenTraceback as error:  # what all failures of its backend derive from
        cause = brief(error).partition(" Set TORCH")[0]
        raise UserError(
            f"model.compile is set, but torch.compile does not work here: {cause}",
            "Turn it off, or install a C++ compiler and Python's headers, and Triton for a GPU.",
        ) from error


def compile_layers(model: torch.nn.Module) -> bool:
    """Returns whether any layer is compiled. Attention is not, since its boundaries change with each step."""
    layers = [module for module in model.modules() if isinstance(module, transformers.GradientCheckpointingLayer)]
    # Layers share compiled code whatever their hooks, so a thinned last layer could lose its hooks.
    layers = [layer for layer in layers if not any(part._forward_pre_hooks for part in layer.modules())]
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _VARIANTS)
    for layer in layers:
        layer.compile(dynamic=True)
    return bool(layers)

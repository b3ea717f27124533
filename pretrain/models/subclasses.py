"""What to know of a model whose class may be a user's subclass of a stock one."""

import inspect
from typing import Any

import torch

CUSTOM_CLASS = "custom_model_class"
"""A field of the config. It names the model's class if the stock class would compute something else."""


def stock_class(model: torch.nn.Module) -> type:
    """The model's class, or the nearest one of transformers that it derives from."""
    return next(one for one in type(model).__mro__ if one.__module__.startswith("transformers."))


def is_bare(model: Any) -> bool:
    """Whether it is an encoder without a head, as `AutoModel` gives. Its weights' names have no prefix."""
    return model.base_model is model and not model.config.is_encoder_decoder


def accepted_inputs(model: torch.nn.Module) -> set[str]:
    """A `forward` that takes any keyword is expected to pass it on to the stock class."""
    own = inspect.signature(model.forward).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in own.values()):
        return set(own)
    return {"return_dict", *own, *inspect.signature(stock_class(model).forward).parameters}  # type: ignore[attr-defined]


def structure(model: torch.nn.Module) -> list[object]:
    """Its modules' classes, its tensors' shapes, and which parameters are tied."""
    classes = [(name, type(module), "forward" in vars(module)) for name, module in model.named_modules()]
    shapes = [(name, tensor.shape) for name, tensor in model.state_dict().items()]
    return [classes, shapes, list(dict(model.named_parameters()))]

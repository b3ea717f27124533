"""Changing a model for a while, and putting it back as it was."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

Conversion = Callable[[torch.Tensor], torch.Tensor]


class ModelSnapshot:
    """The class and the attributes, hooks included, of every module and config. It copies no tensor's values."""

    def __init__(self, model: torch.nn.Module) -> None:
        configs = {id(module.config): module.config for module in model.modules() if hasattr(module, "config")}
        owners = [*model.modules(), *(config for config in configs.values() if hasattr(config, "__dict__"))]
        self._classes = [(owner, type(owner)) for owner in owners]
        # Hooks and children are in dicts. These are refilled in place, since a hook's handle refers to its dict.
        dicts = [d for owner in owners for d in (vars(owner), *vars(owner).values()) if isinstance(d, dict)]
        self._contents = [(d, dict(d)) for d in dicts]

    def restore(self) -> None:
        for owner, original in self._classes:
            object.__setattr__(owner, "__class__", original)
        for live, saved in self._contents:
            live.clear()
            live.update(saved)


@contextmanager
def substituted(model: torch.nn.Module, for_parameter: Conversion, for_buffer: Conversion) -> Iterator[None]:
    """Run the model on other tensors than its own, and uncompiled.

    Tied parameters stay tied, and gradients are dropped as they arrive. A deep copy would not do: hooks and objectives
    hold on to the original modules.
    """

    @functools.cache
    def substitute(original: torch.nn.Parameter) -> torch.nn.Parameter:
        parameter = torch.nn.Parameter(for_parameter(original), original.requires_grad)
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(lambda done: setattr(done, "grad", None))
        return parameter

    snapshot = ModelSnapshot(model)
    try:
        for module in model.modules():
            vars(module).update(
                _parameters={name: p if p is None else substitute(p) for name, p in module._parameters.items()},
                _buffers={name: b if b is None else for_buffer(b) for name, b in module._buffers.items()},
                _compiled_call_impl=None,
            )
        yield
    finally:
        snapshot.restore()

"""Running a model on other tensors than its own, and leaving it as it was."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

Conversion = Callable[[torch.Tensor], torch.Tensor]


@contextmanager
def substituted(model: torch.nn.Module, for_parameter: Conversion, for_buffer: Conversion) -> Iterator[None]:
    """Tied parameters stay tied, gradients are dropped as they arrive, and compiled layers run uncompiled.

    A deep copy would not do: hooks and objectives hold on to the original modules.
    """

    @functools.cache
    def substitute(own: torch.nn.Parameter) -> torch.nn.Parameter:
        parameter = torch.nn.Parameter(for_parameter(own), own.requires_grad)
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(lambda done: setattr(done, "grad", None))
        return parameter

    attributes = {module: dict(vars(module)) for module in model.modules()}
    try:
        for module in attributes:
            vars(module).update(
                _parameters={name: p if p is None else substitute(p) for name, p in module._parameters.items()},
                _buffers={name: b if b is None else for_buffer(b) for name, b in module._buffers.items()},
                _compiled_call_impl=None,
            )
        yield
    finally:
        for module, own in attributes.items():
            vars(module).clear()
            vars(module).update(own)

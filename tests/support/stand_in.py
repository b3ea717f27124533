"""A stand-in for a GPU: the `meta` device, which here refuses what a GPU refuses and notes what it would wait for.

with StandIn() as device:
    ...
device.operators, device.synchronisations

Its tensors have no values, and a number that reaches the host is 0.
"""

import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from pretrain.engine.engine import Engine
from pretrain.engine.memory import meta_device
from pretrain.engine.memory.meta_device import META, LikeDevice, WithoutValues, tensors_in
from pretrain.engine.updates import DirectUpdate
from pretrain.models.optimized import OPTIMIZATIONS
from pretrain.models.optimized.linear import OneDnnLinear
from pretrain.models.packed import PackedModel
from pretrain.objectives.scoring import ModelWithLoss

aten = torch.ops.aten
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor)


class MixedDevices(Exception):
    pass


class StandIn(ExitStack):
    def __init__(self, autocast=None):
        super().__init__()
        self._autocast = autocast
        self.operators = Counter()
        """By name, without views."""
        self.synchronisations = Counter()
        """By what waits and the function that asks for it, as in "tolist in Engine.step"."""

    def __enter__(self):
        self.enter_context(_Functions(self, self._autocast))
        self.enter_context(_Operators(self))
        return self

    @contextmanager
    def counting(self, owner, name):
        """Gives a counter of the operators that run inside a method."""
        method, inside = getattr(owner, name), Counter()

        def counted(*arguments):
            before = self.operators.copy()
            result = method(*arguments)
            inside.update(self.operators - before)
            return result

        with mock.patch.object(owner, name, counted):
            yield inside

    def wait(self, what):
        frame, plumbing = sys._getframe(), (__file__, meta_device.__file__, f"{Path(torch.__file__).parent}/")
        while frame.f_code.co_filename.startswith(plumbing):
            frame = frame.f_back
        self.synchronisations[f"{what} in {frame.f_code.co_qualname}"] += 1


class _Functions(LikeDevice):
    """Sees the copies that reach no operator on `meta`."""

    def __init__(self, device, autocast):
        super().__init__("cuda", autocast)
        self._device = device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.tolist and args[0].is_meta:
            self._device.wait("tolist")
            return torch.zeros(args[0].shape, dtype=args[0].dtype).tolist()
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and args[0].is_meta:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(isinstance(index, list) for index in indices):
                self._device.wait("a copy from the host")
        result = super().__torch_function__(function, types, args, kwargs)
        if function in _FROM_DATA and result.is_meta and not (args and torch.is_tensor(args[-1])):
            self._device.wait("a copy from the host")
        return result


class _Operators(WithoutValues):
    def __init__(self, device):
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors, name = tensors_in((args, kwargs)), operator.overloadpacket.__name__
        if any(tensor.is_meta for tensor in tensors) or kwargs.get("device") == META:
            self._device.operators[name] += not operator.is_view
            if what := _waits_for(operator, args, kwargs, [t for t in tensors if not t.is_meta]):
                self._device.wait(what)
        if operator is aten.copy_.default and not args[0].is_meta and args[1].is_meta:
            return args[0].zero_()
        return super().__torch_dispatch__(operator, types, args, kwargs)


def _waits_for(operator, args, kwargs, on_host):
    name = operator.overloadpacket.__name__
    if operator in (aten._to_copy.default, aten.copy_.default):
        is_in_place = operator is aten.copy_.default
        source, target = (args[1], args[0].device) if is_in_place else (args[0], kwargs.get("device", args[0].device))
        if source.device == target or kwargs.get("non_blocking") or any(args[2:]):
            return None
        return "a copy to the host" if source.is_meta else "a copy from the host"
    if operator.overloadpacket in _INDEXING and args[0].is_meta:
        indices = tensors_in(args[1])
        if any(index.dtype == torch.bool for index in indices):
            return "a boolean mask"
        if any(not index.is_meta for index in indices):
            return "a copy from the host"
    # CUDA takes a tensor without dimensions as a number, but writes to none on the host.
    if any(tensor.dim() for tensor in on_host) or (name.endswith("_") and any(t is args[0] for t in on_host)):
        raise MixedDevices(f"{name} got tensors on the host and on the device")
    needs_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
    if needs_values and operator.overloadpacket is not aten.index and kwargs.get("output_size") is None:
        return "item" if operator is aten._local_scalar_dense.default else name
    return None


def engine_on_stand_in(setup, kernel, resources):
    """A run's engine on ZeRO stage 0 or 1. DeepSpeed starts it on the CPU, and then its tensors move."""
    model_with_loss = ModelWithLoss(setup.model, setup.inputs.objective)
    for module in setup.model.modules():
        if isinstance(module, OneDnnLinear):  # the other modules for CPUs run their stock code on `meta`
            module.__class__ = torch.nn.Linear
        elif isinstance(module, torch.nn.LayerNorm) and kernel == "triton":
            module.__class__ = torch.nn.LayerNorm
    for packed in (setup.model, *vars(model_with_loss.objective.head).values()):
        if isinstance(packed, PackedModel):
            packed.kernel = kernel
            packed.optimizations = [name for name in packed.optimizations if OPTIMIZATIONS[name].device != "cpu"]
            for name in ("vocabulary", "gpu_norm"):
                OPTIMIZATIONS[name].install(packed.stock)
    ranks = replace(setup.ranks, device=META)

    def update_on_stand_in(deepspeed_engine, parameters, settings, _):
        held = vars(deepspeed_engine.optimizer).values() if settings.stage else ()
        tensors = tensors_in([value for value in held if type(value) is list])
        for tensor in {*model_with_loss.parameters(), *tensors}:
            _move(tensor)
        model_with_loss.to(META)
        return DirectUpdate(deepspeed_engine, parameters, settings, ranks)

    with mock.patch("pretrain.engine.engine.DirectUpdate", update_on_stand_in):
        engine = Engine(model_with_loss, setup.settings, setup.experiment.optimizer, setup.ranks)
    resources.callback(engine.close)
    engine._ranks = engine._optimizer.ranks = ranks
    resources.enter_context(mock.patch("torch.optim.adam._device_dtype_check_for_fused"))  # it would refuse `meta`
    return engine


def _move(tensor):
    """The engine holds this very object. `swap_tensors` refuses it, since DeepSpeed has weak references."""
    storage = torch.empty(tensor.untyped_storage().nbytes() // tensor.itemsize, dtype=tensor.dtype, device=META)
    moved = storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()
    torch._C._swap_tensor_impl(tensor, moved.requires_grad_(tensor.requires_grad))
    tensor._post_accumulate_grad_hooks = None  # they stayed with the values

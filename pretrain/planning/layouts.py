"""Ways to lay a step over the devices: what each takes in memory and traffic, and which to choose."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
import transformers

from pretrain.build.packing import pack_with_kernel
from pretrain.config.experiment import Experiment
from pretrain.engine.memory import estimates
from pretrain.engine.memory.activations import Activations, measure_activations
from pretrain.engine.optimizers import OPTIMIZERS
from pretrain.engine.settings import EngineSettings, resolve_settings
from pretrain.models.building import enable_activation_checkpointing
from pretrain.objectives.base import Objective
from pretrain.objectives.scoring import ModelWithLoss
from pretrain.planning.machine import Machine

_EFFICIENT_TOKENS = {"cpu": 1024, "cuda": 8192}
"""A smaller micro-batch leaves the device waiting."""


@dataclass(frozen=True)
class Layout:
    settings: EngineSettings
    accumulation: int
    micro_tokens: int
    """In a micro-batch as it comes out, which may be fewer than would fit."""
    memory_bytes: int
    state_bytes: int
    communication_bytes: int
    """What each rank sends in a step."""
    fits: bool


@dataclass(frozen=True)
class Layouts:
    experiment: Experiment
    machine: Machine
    model: transformers.PreTrainedModel
    build_model: Callable[[], transformers.PreTrainedModel]
    """Gives another such model, for a measurement to change."""
    objective: Objective
    mean_length: float
    step_tokens: float
    steps: int | None
    _measured: dict[tuple, tuple[Activations, bool]] = field(default_factory=dict)

    def of(self, settings: EngineSettings, micro_tokens: int | None = None) -> Layout:
        """As training would divide the step."""
        ranks, activations, length = self.machine.ranks, self._measure(settings)[0], self.objective.max_length
        state = estimates.ModelState.of(self.model, self.experiment.optimizer, settings, ranks)
        most = micro_tokens or estimates.tokens_that_fit(activations, state, self.machine.memory, length)
        accumulation = settings.accumulation or math.ceil(self.step_tokens / (ranks.size * most))
        tokens = max(round(self.step_tokens / (ranks.size * accumulation)), length)
        kernels = estimates.kernel_cache_bytes(settings, ranks, self.steps)
        peak = estimates.peak_bytes(activations, state, tokens) + kernels
        saving = estimates.saving_bytes(state) + kernels
        is_copied = ranks.device.type == "cpu" and self.experiment.checkpoint.background is not False
        return Layout(
            settings=settings,
            accumulation=accumulation,
            micro_tokens=tokens,
            memory_bytes=round(max(peak, saving) if is_copied and saving < self.machine.memory else peak),
            state_bytes=round(state.tensor_bytes),
            communication_bytes=round(state.parameters * _sent_per_parameter(settings, ranks.size, accumulation)),
            fits=peak <= self.machine.memory,
        )

    def is_packed(self, settings: EngineSettings) -> bool:
        return self._measure(settings)[1]

    def by_stage(self, planned: Layout) -> list[Layout]:
        """With the same precision and micro-batches."""
        own = replace(planned.settings, accumulation=planned.accumulation)
        is_half, has_chosen_autocast = own.dtype != torch.float32, own.autocast and own.stage > 0
        return [
            self.of(replace(own, stage=stage, autocast=is_half and (stage == 0 or has_chosen_autocast)))
            for stage in self._stages
        ]

    def recommended(self) -> tuple[str, Layout] | None:
        """The shipped JSON with the least traffic that leaves room for micro-batches of an efficient size."""
        ranks = self.machine.ranks
        is_worth_zero = len(self._stages) > 1 and (ranks.size > 1 or self.machine.fastest != torch.float32)
        names = ["zero1", "zero2", "zero3"][: 3 if ranks.size > 1 else 1] if is_worth_zero else ["zero0"]
        can_recompute = getattr(self.model, "supports_gradient_checkpointing", False)
        choices = [(name, recomputes) for recomputes in sorted({False, can_recompute}) for name in names]
        choices += [("zero3_offload", can_recompute)] * (len(self._stages) > 1 and ranks.device.type == "cuda")
        enough = min(_EFFICIENT_TOKENS[ranks.device.type], self.step_tokens / ranks.size) / 2
        fitting: list[tuple[str, Layout]] = []
        for name, recomputes in choices:
            if fitting and name == "zero3_offload":
                break  # it would cost more time than small micro-batches do
            if (layout := self._shipped(name, recomputes)).fits:
                fitting.append((f"ds_configs/{name}.json", layout))
                if layout.micro_tokens >= enough:
                    break
        return max(fitting, key=lambda entry: entry[1].micro_tokens, default=None)

    @property
    def _stages(self) -> range:
        return range(1 if OPTIMIZERS[str(self.experiment.optimizer.name)].needs_whole_tensors else 4)

    def _shipped(self, name: str, recomputes: bool) -> Layout:
        trial = copy.deepcopy(self.experiment)
        trial.deepspeed, trial.model.activation_checkpointing = f"ds_configs/{name}.json", recomputes
        return self.of(resolve_settings(trial, self.machine.ranks, self.machine.fastest)[1])

    def _measure(self, settings: EngineSettings) -> tuple[Activations, bool]:
        key, device = (settings.dtype, settings.autocast, settings.activation_checkpointing), self.machine.ranks.device
        if key not in self._measured:
            kernel, optimized = self._kernel(settings.dtype), self.experiment.model.optimized
            model = pack_with_kernel(self.build_model(), self.objective, kernel, device, optimized)
            if settings.activation_checkpointing:
                enable_activation_checkpointing(model.stock)
            model_with_loss = ModelWithLoss(model, self.objective)
            activations = measure_activations(model_with_loss, settings, device.type, self.mean_length)
            self._measured[key] = activations, model.is_packed
        return self._measured[key]

    def _kernel(self, dtype: torch.dtype) -> str:
        """Training finds it by trying the kernels, which takes the device."""
        if self.experiment.model.attention != "auto":
            return self.experiment.model.attention
        if self.machine.ranks.device.type != "cuda":
            return "sdpa"
        if self.machine.fastest != torch.bfloat16 or dtype == torch.float32:
            return "efficient"
        return "triton" if self.experiment.model.optimized else "flash"


def _sent_per_parameter(settings: EngineSettings, num_ranks: int, accumulation: int) -> float:
    """In a ring, gathering or scattering sends nearly all the values once, and an all-reduce twice."""
    weight = settings.weight_dtype.itemsize
    gradient = 4 if "32" in str(settings.for_deepspeed()["communication_data_type"]) else 2
    by_stage = (
        2 * gradient,
        2 * gradient + weight,
        2 * gradient * accumulation + weight,  # DeepSpeed all-reduces each bucket, and keeps a part
        (gradient + 2 * weight) * accumulation,
    )
    return by_stage[settings.stage] * (num_ranks - 1) / num_ranks

"""Weight-inherited distillation (Wu et al., 2023), as a transform of the model.

The penalty is a proximal step: in each step a marked channel's rows lose a fixed fraction of their norm, until they are
exactly zero. It is applied to a gate beside the rows, and so never meets the optimizer, ZeRO's slices or a loss scale.
"""

from collections.abc import Iterator
from typing import Any

import torch
import transformers

from pretrain.compress.channels import INPUT, OUTPUT, Channels
from pretrain.compress.layout import RESIDUAL, Layout
from pretrain.compress.merging import GATE, is_narrow, merge
from pretrain.compress.modules import add_compactors
from pretrain.compress.ranking import magnitudes, sensitivities, weakest
from pretrain.compress.schedule import ROUNDING, ROUNDS, MaskSchedule
from pretrain.config.experiment import CompressConfig
from pretrain.distributed import Ranks
from pretrain.engine.model_transform import ModelTransform, Weights
from pretrain.engine.optimizers import LR_FACTOR
from pretrain.engine.state import WEIGHT, ShardedState, Slice, TensorSource
from pretrain.errors import UserError

_ALIGNMENT = 8  # fused attention kernels need such head sizes
_LOGGED_COMPACTOR = f".layer.0.attention.self.value.{INPUT}"
_MORE_TIME = "Make the run longer, or leave out compress.every, or raise compress.penalty."


class Compressor(ModelTransform):
    def __init__(
        self, settings: CompressConfig, config: transformers.PreTrainedConfig, lr: float, ranks: Ranks
    ) -> None:
        """`lr` is the optimizer's peak learning rate."""
        self._settings, self._ranks = settings, ranks
        self._layout = Layout(config, settings.width or 0, settings.strategy)
        self._lr_factor = 1.0 if settings.lr is None or not lr else settings.lr / lr
        self._channels: dict[str, Channels] = {}
        self._gates: dict[str, torch.Tensor] = {}
        self._attention: dict[str, Any] = {}

    def wrap(self, model: transformers.PreTrainedModel) -> None:
        self._layout = self._layout.for_parameters(model.state_dict())
        self._channels = add_compactors(model, self._layout)
        self._gates = {name: torch.ones(self._layout.group(name).size, dtype=torch.float64) for name in self._channels}
        layers = enumerate(model.base_model.encoder.layer)
        self._attention = {f"keys.{number}": layer.attention.self for number, layer in layers}
        for name, parameter in model.named_parameters():
            if name.endswith((INPUT, OUTPUT)):
                setattr(parameter, LR_FACTOR, self._lr_factor)
            elif self._settings.compactors_only:
                # They stay with the optimizer, so that checkpoints keep one layout and a resumed run may train them.
                setattr(parameter, LR_FACTOR, 0.0)
                parameter.register_hook(torch.zeros_like)

    def plan(self, steps: int) -> str:
        self._steps, self._schedule = steps, MaskSchedule.of(self._settings, steps)
        end = self._schedule.last_round - 1 + self._schedule.steps_to_close(1.0)
        if end > steps:
            raise UserError(
                f"With {ROUNDS} rounds of compress.every, the model is narrow at step {end:,}, "
                f"but the run ends at step {steps:,}.",
                _MORE_TIME,
            )
        fields = self._layout.narrow_fields
        return (
            f"Compressing from width {self._layout.config.hidden_size} to {self._layout.width}, with "
            f"{fields['num_attention_heads']} heads and feed-forward layers of {fields['intermediate_size']}, "
            f"by step {end:,}"
        )

    def before_step(self, step: int, state: ShardedState) -> None:
        marks = {name: gates < 1 for name, gates in self._gates.items()}
        wanted = {name: self._schedule.marked_at(step, self._layout.group(name)) for name in marks}
        if due := {name: count for name, count in wanted.items() if count > marks[name].sum()}:
            marks |= self._choose(due, state)
        for name, gates in self._gates.items():
            if (marks[name] & (gates > 0)).any():
                shrunk = gates - self._schedule.shrinkage * marks[name].double()
                self._set(name, shrunk.where(shrunk > ROUNDING, 0.0))

    def metrics(self, state: ShardedState) -> dict[str, float]:
        gates = self._gates[RESIDUAL]
        metrics = {"kept_width": (gates == 1).sum().item(), "computed_width": (gates > 0).sum().item()}
        for compactor in state.gather(WEIGHT, lambda name: name.endswith(_LOGGED_COMPACTOR)).values():
            rows = compactor.norm(dim=1) * gates
            metrics["kept_compactor_norm"] = rows[gates == 1].mean().item()
            metrics["marked_compactor_norm"] = rows[gates < 1].norm().item()
        return metrics

    def slices(self) -> Iterator[Slice]:
        if self._ranks.is_main:
            yield from (Slice(f"{GATE}/{name}", tuple(gates.shape), 0, gates) for name, gates in self._gates.items())

    def restore(self, source: TensorSource, step: int) -> None:
        for name, gates in self._gates.items():
            self._set(name, source.read(f"{GATE}/{name}", 0, len(gates)))
        schedule, end = self._schedule, 0
        for name, gates in self._gates.items():
            if (gates == 1).sum() > self._layout.group(name).target:
                end = max(end, max(step, schedule.last_round - 1) + schedule.steps_to_close(1.0))
            elif highest := gates[gates < 1].max().item() if (gates < 1).any() else 0.0:
                end = max(end, step + schedule.steps_to_close(highest))
        if end > self._steps:
            raise UserError(
                f"From step {step:,}, the model is narrow at step {end:,}, but the run ends at step {self._steps:,}.",
                _MORE_TIME,
            )

    def unwrap(
        self, config: transformers.PreTrainedConfig, weights: Weights
    ) -> tuple[transformers.PreTrainedConfig, Weights]:
        if not is_narrow(self._layout, self._gates):  # the steps of a run in tokens or epochs are an estimate
            raise UserError("The run ended before the model was narrow.", "Make it longer: it resumes from here.")
        return merge(self._layout, weights, self._gates)

    def _choose(self, counts: dict[str, int], state: ShardedState) -> dict[str, torch.Tensor]:
        """The main rank chooses for all, from the fp32 state: other hosts might round differently."""
        weights, marks = state.gather_weights(), {}
        moments = state.gather("exp_avg_sq", lambda name: name.endswith((INPUT, OUTPUT)))
        if self._ranks.is_main:
            scores = sensitivities(self._layout, weights, moments)
            if not any(values.any() for values in scores.values()):  # before the first update, or with SGD or Adafactor
                scores = magnitudes(self._layout, weights, self._gates)
            for name, count in counts.items():
                marked_first = scores[name].masked_fill(self._gates[name] < 1, -torch.inf)
                marks[name] = weakest(marked_first, self._layout.group(name), count)
        return self._ranks.gather(marks)[0]

    def _set(self, name: str, gates: torch.Tensor) -> None:
        self._gates[name], channels, group = gates, self._channels[name], self._layout.group(name)
        channels.set_gates(gates, group, self._ranks.device, _ALIGNMENT)
        if name in self._attention:
            count = group.size if channels.index is None else len(channels.index)
            self._attention[name].attention_head_size = count // group.blocks

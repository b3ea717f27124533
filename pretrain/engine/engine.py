"""The optimizer step. The gradient is that of each term's sum over the global batch, divided by its label count."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pretrain.config.experiment import OptimizerConfig
from pretrain.distributed import Ranks
from pretrain.engine.deepspeed_import import load_deepspeed
from pretrain.engine.deepspeed_internals import torch_optimizer
from pretrain.engine.optimizers import LR_FACTOR, make_optimizer
from pretrain.engine.optimizers.base import MomentOptimizer
from pretrain.engine.optimizers.muon import Muon
from pretrain.engine.settings import EngineSettings
from pretrain.engine.state import InMemory, ShardedState, find_partitions
from pretrain.engine.step_timer import StepTimer
from pretrain.engine.updates import DirectUpdate, ZeroUpdate
from pretrain.models.attention.kernels import without_cudnn_attention
from pretrain.models.batch import PackedBatch
from pretrain.objectives.scoring import ModelWithLoss
from pretrain.objectives.step_loss import StepLoss


@dataclass(frozen=True)
class Scores:
    """For each term, over all ranks."""

    terms: Sequence[str]
    weights: Sequence[float]
    loss_sums: Sequence[float]
    correct: Sequence[float]
    """NaN for a term that has no accuracy."""
    counts: Sequence[float]

    @property
    def loss(self) -> float:
        parts = zip(self.weights, self.loss_sums, self.counts, strict=True)
        return sum(weight * total / max(count, 1) for weight, total, count in parts)

    def metrics(self, prefix: str = "") -> dict[str, float]:
        """`loss` and the first term's `accuracy`. With several terms, also the loss and the accuracy of each."""
        metrics = {"loss": self.loss, "accuracy": self.correct[0] / max(self.counts[0], 1)}
        if len(self.terms) > 1:
            for term, total, correct, count in zip(self.terms, self.loss_sums, self.correct, self.counts, strict=True):
                metrics |= {f"{term}_loss": total / max(count, 1), f"{term}_accuracy": correct / max(count, 1)}
        return {prefix + name: v for name, v in metrics.items() if name.endswith("loss") or not math.isnan(v)}


@dataclass(frozen=True)
class StepResult:
    scores: Scores
    grad_norm: float
    """Before clipping."""
    loss_scale: float
    skipped: bool
    is_scale_search: bool
    """Skipped only because a dynamic loss scale was too high, which is routine."""
    seconds: Mapping[str, float]
    """Spent on "forward", "backward" and "optimizer"."""


class _InPrecision(torch.nn.Module):
    """Applies autocast inside DeepSpeed's engine, which turns off an autocast that surrounds it."""

    def __init__(self, model_with_loss: ModelWithLoss, settings: EngineSettings, device: torch.device) -> None:
        super().__init__()
        self.model_with_loss = model_with_loss
        self._autocast = settings.autocasting(device)

    def forward(self, *arguments: Any, instead: Callable | None = None) -> Any:
        with self._autocast:
            return (instead or self.model_with_loss)(*arguments)


class Engine:
    def __init__(
        self, model_with_loss: ModelWithLoss, settings: EngineSettings, optimizer: OptimizerConfig, ranks: Ranks
    ) -> None:
        self._settings, self._ranks, self._terms = settings, ranks, model_with_loss.objective.terms
        self._objective, self._weights = model_with_loss.objective, model_with_loss.objective.weights
        self.loss_scale = settings.loss_scale()
        self.updates = 0
        model = model_with_loss.model.stock
        named_shapes = {p: (name, tuple(p.shape)) for name, p in model.named_parameters() if p.requires_grad}
        unrounded = InMemory({name: parameter.data for name, parameter in model.named_parameters()})
        self._optimizer = make_optimizer(model, optimizer, settings.json_file)
        self._engine, *_ = load_deepspeed(ranks.device).initialize(
            model=_InPrecision(model_with_loss, settings, ranks.device),
            optimizer=self._optimizer,
            config=settings.for_deepspeed(),
        )
        partitions = find_partitions(self._engine.optimizer, settings.stage, named_shapes, ranks)
        self.state = ShardedState(partitions, self._engine, settings.stage, ranks)
        self.state.check_layout(unrounded, settings.weight_dtype)
        if settings.dtype != torch.float32 and not settings.autocast:
            self.state.load_weights(unrounded)  # DeepSpeed made its fp32 copies from the rounded weights
        if isinstance(self._optimizer, MomentOptimizer):
            self._optimizer.locate(partitions, ranks, is_sharded=settings.stage > 0)
        if isinstance(self._optimizer, Muon) and settings.dtype == torch.bfloat16:
            self._optimizer.matmul_dtype = settings.dtype
        self._update = (
            DirectUpdate(self._engine, list(named_shapes), settings, ranks)
            if settings.stage == 0 or settings.sums_gradients
            else ZeroUpdate(self._engine, settings, ranks)
        )
        self._timer = StepTimer(ranks.device)

    @without_cudnn_attention()
    def step(
        self, micro_batches: Sequence[PackedBatch], counts: Sequence[float], lr: float, count_correct: bool
    ) -> StepResult:
        """Every rank passes the same number of micro-batches, and the same label `counts` of the global batch."""
        engine, device, scale = self._engine, self._ranks.device, self.loss_scale.value
        for group in self._optimizer.param_groups:
            group["lr"] = lr * group[LR_FACTOR]
        factor = self._ranks.size  # the gradients are averaged over the ranks
        factors = [factor * weight / max(count, 1) for weight, count in zip(self._weights, counts, strict=True)]
        weights = torch.tensor(factors).to(device, non_blocking=True)
        totals = torch.zeros(2, len(counts), dtype=torch.float64, device=device)
        timer, step_loss, seed = self._timer, StepLoss(self._objective, self._ranks), torch.initial_seed()
        spans_step = bool(self._objective.step_terms)

        def forward(number: int, batch: PackedBatch) -> tuple[torch.Tensor, torch.Tensor]:
            if spans_step:  # both passes of a micro-batch must draw the same dropout masks
                torch.manual_seed(seed ^ number)
            return self._forward(batch, count_correct and torch.is_grad_enabled(), step_loss.of(number, batch))

        timer.begin()
        with torch.no_grad():
            for number, batch in enumerate(micro_batches[1:] if spans_step else (), start=2):
                forward(number, batch)
        for number, batch in enumerate(micro_batches, start=1):
            is_last = number == len(micro_batches)
            engine.set_gradient_accumulation_boundary(is_last)
            losses, correct = forward(number, batch)
            totals += torch.stack([losses.detach(), correct])
            if spans_step and number == 1:
                totals += step_loss.compute()
            timer.end("forward")
            self._ranks.heartbeat.position += 1
            # Zero times a non-finite loss is NaN, so such a loss makes the gradients NaN and the step is skipped.
            self._update.backward((losses * (weights + 0 * losses.detach())).sum(), scale, is_last)
            timer.end("backward")
        sums, grad_norm = self._update.apply(totals.flatten(), scale)
        timer.end("optimizer")
        scores = Scores(self._terms, self._weights, sums[: len(counts)], sums[len(counts) :], counts)
        skipped, has_loss = not math.isfinite(grad_norm), math.isfinite(scores.loss)
        is_scale_search = skipped and has_loss and self.loss_scale.can_fall
        if has_loss:  # a lower scale cannot fix the forward pass
            self.loss_scale.update(overflowed=skipped)
        self.updates += not skipped
        return StepResult(scores, grad_norm, scale, skipped, is_scale_search, timer.seconds())

    @without_cudnn_attention()
    @torch.no_grad()
    def evaluate(self, micro_batches: Iterable[PackedBatch]) -> Scores:
        """Every rank passes the same number of micro-batches. A loss that spans a step sees all of them at once."""
        totals = torch.zeros(3, len(self._terms), dtype=torch.float64, device=self._ranks.device)
        step_loss = StepLoss(self._objective, self._ranks)
        self._engine.eval()
        for number, batch in enumerate(micro_batches):
            totals[:2] += torch.stack(self._forward(batch, True, step_loss.of(number, batch)))
            counts = torch.tensor([len(batch.targets[term].labels) for term in self._terms])
            totals[2] += counts.to(totals.device, non_blocking=True)
        self._engine.train()
        totals[:2] += step_loss.compute()
        return Scores(self._terms, self._weights, *self._ranks.sum_on_device(totals).tolist())

    @without_cudnn_attention()
    @torch.no_grad()
    def apply(self, function: Callable[[PackedBatch], Any], batch: PackedBatch) -> Any:
        """Run a function that calls the model, in evaluation mode. Every rank calls this equally often."""
        self._engine.eval()
        result = self._forward(batch, instead=function)
        self._engine.train()
        return result

    def close(self) -> None:
        """Frees the weights, the gradients and the optimizer's state. The model cannot be used afterwards.

        Dropping them is not enough: they lie in reference cycles, some through hooks that the collector cannot see, and
        a traceback holds them too.
        """
        self._update.close()
        self._objective.head.release()
        self._engine.destroy()
        for parameter in self._engine.module.parameters():
            parameter.grad = None
            parameter.data = parameter.new_empty(0)
            vars(parameter).clear()  # ZeRO hangs its slices here
        for buffer in self._engine.module.buffers():
            buffer.data = buffer.new_empty(0)
        for holder in (self._engine.optimizer, torch_optimizer(self._engine), self.state):
            vars(holder).clear()

    def _forward(self, batch: PackedBatch, *arguments: Any, instead: Callable | None = None) -> Any:
        self._ranks.heartbeat.position += 1
        return self._engine(batch.to(self._ranks.device), *arguments, instead=instead)

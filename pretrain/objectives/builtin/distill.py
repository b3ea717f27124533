"""Learning from a frozen teacher: its masked-LM logits (Hinton et al., 2015), or its attention relations (MiniLMv2)."""

import math
import re
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
import torch
import transformers
from torch.nn import functional

from pretrain.config.objective_settings import ObjectiveConfig
from pretrain.errors import UserError
from pretrain.models.batch import Example, PackedBatch, Targets
from pretrain.models.layers import layer_stack
from pretrain.models.optimized.filler import filler_for
from pretrain.models.packed import PackedModel
from pretrain.models.teacher import Teacher, TeacherSource
from pretrain.objectives.base import Objective
from pretrain.objectives.builtin.mlm import MaskedLM
from pretrain.objectives.divergences import logit_divergence, relation_divergence
from pretrain.objectives.head import BareHead, Head, Predictions
from pretrain.objectives.masking import Masked
from pretrain.objectives.needs import unmet_need
from pretrain.objectives.texts.base import Text

_PROJECTION = re.compile(r".*\.((query|key|value)(_proj)?|[qkv](_lin|_proj)?|Wqkv)")
_TEACHERS_HEAD_SIZE = 16
"""It gives MiniLMv2's 48 relation heads for a base-sized teacher, and its 64 for a large one."""


class TaughtHead(Head):
    source: TeacherSource
    """It is set when the run's inputs are resolved."""
    teacher: Teacher

    def bind(self, model: PackedModel) -> None:
        self.teacher = Teacher(self.source, model, self.vocabulary)

    def release(self) -> None:
        vars(self).pop("teacher", None)

    def frozen_model(self) -> transformers.PreTrainedModel:
        return self.source.without_storage()


class _LogitHead(TaughtHead):
    def predict(self, model: PackedModel, batch: PackedBatch) -> Predictions:
        positions, size = batch.targets["mlm"].positions, self.vocabulary.size
        count, taught = len(positions), len(batch.targets["distill"].positions)
        if "filler" in model.optimizations:
            positions = functional.pad(positions, (0, filler_for(count)))
        logits = model(batch, positions).logits[0, :count]
        wanted = logits.detach()
        if taught:  # not when a likelihood is being scored
            with self.teacher.computing_like(logits):
                wanted = self.teacher(batch, positions).logits[0]
        # Either model may have more rows of embeddings than there are tokens.
        return {"mlm": logits, "distill": (logits[:taught, :size], wanted[:taught, :size])}


class LogitDistillation(MaskedLM):
    """Both models see the same masked text, and are compared only at the positions that have labels."""

    head_class = _LogitHead
    terms = ("mlm", "distill")

    @classmethod
    def variant(cls, config: ObjectiveConfig) -> type[Objective]:
        return RelationDistillation if config.distillation == "relations" else cls

    @property
    def weights(self) -> Sequence[float]:
        return [self.config.mlm_weight, 1.0]

    def corrupt(self, text: Text, rng: np.random.Generator) -> Example:
        input_ids, targets = self.mask(text, rng)
        return Example(input_ids, dict.fromkeys(self.terms, targets), text.second_segment)

    def targets(self, masked: Masked) -> dict[str, Targets[np.ndarray]]:
        return dict.fromkeys(self.terms, masked.targets)

    def summed_loss(self, term: str, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        if term == "mlm":
            return super().summed_loss(term, logits, labels)
        return logit_divergence(logits, labels, self.config.temperature)


class _RelationHead(TaughtHead, BareHead):
    def bind(self, model: PackedModel) -> None:
        super().bind(model)
        widths = [self._width(one) for one in (model, self.teacher)]
        common, most = math.gcd(*widths), max(1, widths[1] // _TEACHERS_HEAD_SIZE)
        self._heads = self.config.relation_heads or max(n for n in range(1, most + 1) if common % n == 0)
        if common % self._heads:
            problem = f"objective.relation_heads is {self._heads}, but the widths are {widths[0]} and {widths[1]}."
            raise UserError(problem, f"It must divide {common}.")

    def predict(self, model: PackedModel, batch: PackedBatch) -> Predictions:
        """The loss itself, since only here are the boundaries known."""
        own = _queries_keys_and_values(model, batch)
        with self.teacher.computing_like(own[0]):
            wanted = _queries_keys_and_values(self.teacher, batch)
        losses = [relation_divergence(*both, batch.boundaries, self._heads) for both in zip(own, wanted, strict=True)]
        counted = torch.stack(losses)[: 3 * bool(len(batch.targets["relations"].labels))]  # a filler has no labels
        return {"relations": (counted, counted.detach())}

    def _width(self, model: PackedModel) -> int:
        projections = _projections(model)
        if len(projections) not in (1, 3):
            need = f"to find the queries, keys and values of {model.stock.config.model_type}"
            raise unmet_need(self.config, need, "Set objective.distillation: logits, or use another family.")
        return sum(projection.out_features for projection in projections) // 3


class RelationDistillation(Objective):
    """The student's last layer learns from one of the teacher's, on text without masks."""

    head_class = _RelationHead
    terms = ("relations",)
    length_change = 0

    def corrupt(self, text: Text, rng: np.random.Generator) -> Example:
        return Example(text.ids, {"relations": Targets(np.arange(len(text.ids)), text.ids)}, text.second_segment)

    def summed_loss(self, term: str, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return logits.sum()


def _projections(model: PackedModel) -> list[torch.nn.Linear]:
    """Those of the last layer for queries, keys and values, or one for all three."""
    found = layer_stack(model.stock)
    modules = dict(found[1][-1].named_modules()) if found else {}
    names = [name for name in modules if _PROJECTION.fullmatch(name) and isinstance(modules[name], torch.nn.Linear)]
    return [modules[name] for name in sorted(names, key=lambda name: "Wqkv".index(name.rpartition(".")[2][0]))]


def _queries_keys_and_values(model: PackedModel, batch: PackedBatch) -> list[torch.Tensor]:
    """A row for each token, with all heads joined, and before any rotary embedding."""
    projections, outputs = _projections(model), dict[torch.nn.Module, torch.Tensor]()

    def record(module: torch.nn.Module, _inputs: object, output: torch.Tensor) -> None:
        outputs.setdefault(module, output)  # DeBERTa then projects its relative positions too

    with ExitStack() as hooks:
        for projection in projections:
            hooks.enter_context(projection.register_forward_hook(record))
        model(batch, torch.arange(len(batch.input_ids), device=batch.input_ids.device))
    rows = [model.by_token(batch, outputs[projection]) for projection in projections]
    return rows if len(rows) == 3 else list(rows[0].chunk(3, 1))

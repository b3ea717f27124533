"""Measuring the memory of a forward and a backward pass: the real model and objective run on the `meta` device."""

import copy
import logging
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from pretrain.engine.memory.meta_device import META, LikeDevice, WithoutValues, tensors_in
from pretrain.engine.settings import EngineSettings
from pretrain.errors import brief
from pretrain.models.batch import Example, PackedBatch, Targets
from pretrain.models.substitution import substituted
from pretrain.objectives import OBJECTIVES
from pretrain.objectives.base import Objective
from pretrain.objectives.scoring import ModelWithLoss
from pretrain.objectives.step_loss import summed_outputs
from pretrain.objectives.texts.base import Text

MOST_TOKENS = {"cpu": 4096, "cuda": 131_072}
"""Larger micro-batches are no faster."""

_CEILING_BYTES_PER_VALUE = 64
_NEARLY_FULL = 0.9

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Activations:
    """The peak in bytes, beside the weights and their summed gradients."""

    base: float
    per_token: float

    def at(self, tokens: float) -> float:
        return self.base + self.per_token * tokens


def measure_activations(
    model_with_loss: ModelWithLoss, settings: EngineSettings, kind: str, mean_length: float
) -> Activations:
    """The line through the peaks of one sequence and of the most tokens. It is the same at every start of a run."""
    objective = _without_users_code(model_with_loss.objective)
    model_with_loss = ModelWithLoss(model_with_loss.model, objective)
    longest = objective.largest_example()

    def peak(example: Example, rows: int) -> tuple[int, int]:
        batch = PackedBatch.of([example] * rows, objective.terms)
        return rows * example.length, peak_of_passes(model_with_loss, batch, settings, kind)

    examples = [longest]
    if not model_with_loss.model.is_packed and mean_length < _NEARLY_FULL * objective.max_length:
        # DeBERTa keeps its position keys once for each row, so short rows cost more a token.
        shorter = copy.copy(objective)
        shorter.max_length = max(objective.needs.min_length, round(mean_length))
        examples.append(shorter.largest_example())
    try:
        fewest, least = peak(longest, 1)
        points = [peak(example, max(2 * fewest, MOST_TOKENS[kind]) // example.length) for example in examples]
    except Exception as error:  # noqa: BLE001 - without values, a rare family may fail in any way
        log.warning("The activations' memory cannot be measured, and is left out of the estimate: %s", brief(error))
        return Activations(0, 0)
    per_token = max((size - least) / (tokens - fewest) for tokens, size in points)
    return Activations(max(0, least - per_token * fewest), per_token)


def is_built_in(objective: Objective) -> bool:
    return type(objective) in (kind.variant(objective.config) for kind in OBJECTIVES.values())


def _without_users_code(objective: Objective) -> Objective:
    """A user's `corrupt` may rely on real text, and a user's loss may keep tensors on whichever device it meets.

    So the base class's take their place. Without a `corrupt` to go by, every token has a label in every term.
    """
    if is_built_in(objective):
        return objective
    base = next(parent for parent in type(objective).__mro__ if parent in (Objective, *OBJECTIVES.values()))

    def label_every_token(text: Text, _: np.random.Generator) -> Example:
        return Example(text.ids, dict.fromkeys(objective.terms, Targets(np.arange(len(text.ids)), text.ids)))

    stand_in = copy.copy(objective)
    for name in ("corrupt", "summed_loss"):
        setattr(stand_in, name, partial(getattr(base, name), stand_in))
    if base is Objective:
        vars(stand_in)["corrupt"] = label_every_token
    return stand_in


def activations_ceiling(model_with_loss: ModelWithLoss) -> Activations:
    """Far more than a built-in objective takes, and free to work out. If even this fits, measuring tells nothing new.

    It allows each token 16 fp32 copies of the longest side of every parameter, in every layer, and as many of each
    head's scores, also over relative positions.
    """
    config, parameters = model_with_loss.model.stock.config, list(model_with_loss.parameters())
    frozen = model_with_loss.objective.head.frozen_model()
    parameters += frozen.parameters() if frozen else ()
    widths = sum(max(parameter.shape, default=1) for parameter in parameters)
    scores = config.num_attention_heads * (
        model_with_loss.objective.max_length + getattr(config, "max_position_embeddings", 0)
    )
    per_token = _CEILING_BYTES_PER_VALUE * config.num_hidden_layers * (widths + scores)
    return Activations(_CEILING_BYTES_PER_VALUE * sum(parameter.numel() for parameter in parameters), per_token)


def peak_of_passes(model_with_loss: ModelWithLoss, batch: PackedBatch, settings: EngineSettings, kind: str) -> int:
    """The most bytes that are alive at once, whether autograd keeps them, a `ctx` does, or they are only passing."""
    like_device = LikeDevice(kind, settings.dtype if settings.autocast else None)
    live, dtype = _LiveBytes(), settings.weight_dtype
    with (
        substituted(model_with_loss, lambda p: torch.empty(p.shape, dtype=dtype, device=META), lambda b: b.to(META)),
        torch.random.fork_rng(devices=[]),
        torch.enable_grad(),
        like_device,
        live,
    ):
        torch.default_generator.manual_seed(0)  # some families skip layers at random
        model_with_loss(batch.to(META), False, summed_outputs)[0].sum().backward()
    return live.peak


def _layout(tensor: torch.Tensor) -> tuple:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.is_meta


class _LiveBytes(WithoutValues):
    """Counts each storage from the operator that makes it until it is freed. Views cost nothing."""

    def __init__(self) -> None:
        super().__init__()
        self._now = self.peak = 0
        self._layouts: dict[str, tuple] = {}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Sequence = (), kwargs: Mapping | None = None) -> Any:
        if operator.is_view:
            return operator(*args, **kwargs or {})
        # PyTorch works most shapes out in Python, slowly, and every layer asks the same.
        call = repr((operator, tree_map_only(torch.Tensor, _layout, (args, kwargs))))
        if layout := self._layouts.get(call):
            result = torch.empty_strided(*layout[:2], dtype=layout[2], device=META)
        else:
            result = super().__torch_dispatch__(operator, types, args, kwargs)
        given = {tensor.untyped_storage() for tensor in tensors_in((args, kwargs))}
        for storage in {tensor.untyped_storage() for tensor in tensors_in(result) if tensor.is_meta} - given:
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())
            if isinstance(result, torch.Tensor):
                self._layouts[call] = _layout(result)
        return result

    def _add(self, size: int) -> None:
        self._now += size
        self.peak = max(self.peak, self._now)

"""The checks' reference and their tolerances: stock `transformers` in fp32 on the CPU, padded, in a plain loop."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from pretrain.doctor.results import Outcome
from pretrain.doctor.synthetic import CLS, MASK, PAD, SEP, make_texts
from pretrain.models.batch import Example, Targets
from pretrain.objectives.base import Objective
from pretrain.objectives.needs import DataNeeds
from pretrain.objectives.texts.base import Text

VOCAB_SIZE = 203  # odd, so that a GPU pads it
MAX_LENGTH = 160  # more than one block of flash attention

# The largest relative errors that rounding explains: several times those seen on a CPU.
LOSS_TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}
GRADIENT_TOLERANCE = {torch.float32: 2e-3, torch.float16: 2e-2, torch.bfloat16: 6e-2}

# The initial weights are large, so that attention is far from uniform and a wrong mask or position shows.
_SHAPE = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 128}
_SHAPE_AND_VOCABULARY = _SHAPE | {"vocab_size": VOCAB_SIZE, "pad_token_id": PAD, "initializer_range": 0.1}
FAMILIES: dict[str, dict[str, Any]] = {
    "bert": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "modernbert": {"local_attention": 8, "global_attn_every_n_layers": 2}
    | {"bos_token_id": CLS, "cls_token_id": CLS, "eos_token_id": SEP, "sep_token_id": SEP},
}

Tensors = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Trajectory:
    losses: Sequence[float]
    gradient_norms: Sequence[float]
    weights: Tensors
    """After the last step."""


class FixedMasks(Objective):
    """Masked LM without randomness, so that the reference can build the same examples by itself."""

    needs = DataNeeds(mask_token=True)
    length_change = 0

    def corrupt(self, text: Text, rng: np.random.Generator) -> Example:
        return masked(text.ids)


def masked(ids: np.ndarray) -> Example:
    positions, inputs = np.arange(1, len(ids) - 1, 4), ids.astype(np.int64)
    labels = inputs[positions]
    inputs[positions] = MASK
    return Example(inputs, {"mlm": Targets(positions, labels)})


def uneven_texts(count: int) -> list[np.ndarray]:
    return make_texts(np.resize([MAX_LENGTH - 2, 31, 31, 2, 67, 9, 14, 20], count), VOCAB_SIZE)


def examples_of(texts: Sequence[np.ndarray]) -> list[Example]:
    return [masked(np.array([CLS, *text, SEP])) for text in texts]


def stock_model(family: str) -> transformers.PreTrainedModel:
    config = transformers.AutoConfig.for_model(family, **_SHAPE_AND_VOCABULARY, **FAMILIES[family])
    model = transformers.AutoModelForMaskedLM.from_config(config, attn_implementation="eager")
    rng = np.random.default_rng(0)  # torch's random numbers may differ between hosts' CPUs
    for parameter in (parameter for parameter in model.parameters() if parameter.dim() > 1):
        parameter.data = torch.from_numpy(rng.normal(0, config.initializer_range, parameter.shape)).float()
    return model


def padded_loss(model: transformers.PreTrainedModel, examples: Sequence[Example]) -> torch.Tensor:
    ids = pad_sequence([torch.from_numpy(example.input_ids) for example in examples], True, PAD)
    labels = torch.full_like(ids, -100)
    for row, example in zip(labels, examples, strict=True):
        row[example.targets["mlm"].positions] = torch.from_numpy(example.targets["mlm"].labels)
    return model(input_ids=ids, attention_mask=ids != PAD, labels=labels).loss


def train_with_sgd(
    start: transformers.PreTrainedModel, examples: Sequence[Example], steps: int, lr: float, clipping: float
) -> Trajectory:
    """Every step is on all the examples."""
    model, losses, norms = copy.deepcopy(start), [], []
    optimizer = torch.optim.SGD(model.parameters(), lr)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = padded_loss(model, examples)
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), clipping).item())
        optimizer.step()
    return Trajectory(losses, norms, {name: weight.detach() for name, weight in model.named_parameters()})


def largest_error(found: Sequence[float], expected: Sequence[float]) -> float:
    """The largest relative error. It is NaN if a value is, and infinite if one is missing."""
    if len(found) != len(expected):
        return float("inf")
    return float(np.abs(np.divide(found, expected) - 1).max())


def tensor_error(found: Tensors, expected: Tensors) -> float:
    """The relative error of all the tensors, taken as one vector."""
    ours, theirs = (torch.cat([side[name].cpu().double().flatten() for name in expected]) for side in (found, expected))
    return ((ours - theirs).norm() / theirs.norm()).item()


def judge(subject: str, errors: Mapping[str, tuple[float, float]], remedy: str) -> Outcome:
    """`errors` has each quantity's error and its tolerance."""
    excess = {name: f" (allowed: {limit:.0e})" for name, (error, limit) in errors.items() if not error <= limit}
    parts = [f"{name} {error:.1e}{excess.get(name, '')}" for name, (error, _) in errors.items()]
    return f"{subject}: {', '.join(parts)}", remedy if excess else ""

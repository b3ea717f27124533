"""The mean of several models, tensor by tensor."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from pretrain.conversion.source import Stored
from pretrain.conversion.stock_model import Model
from pretrain.errors import UserError

# Config fields that leave the weights' meaning as it is.
_FREE_FIELDS = ("drop", "initializer", "version", "architectures", "dtype", "_name_or_path", "use_cache", "_token_id")


def average(models: Sequence[Model]) -> Model:
    """With the first one's config, tokenizer and account."""
    first, *others = models
    expected = dict(_facts(first))
    for other in others:
        found = dict(_facts(other))
        differences = [
            f"{name} is {found.get(name)}, not {value}"
            for name, value in expected.items()
            # A config may carry fields that its class does not know.
            if found.get(name, value if name.startswith("its ") else None) != value
        ]
        differences += [f"it has {name}" for name in found if name not in expected and not name.startswith("its ")]
        tokenizers = [model.source.tokenizer for model in (first, other) if model.source.tokenizer is not None]
        if tokenizers and tokenizers[0].get_vocab() != tokenizers[-1].get_vocab():
            differences.append("its tokenizer has other ids")
        if first.source.channels and other.source.channels not in ({}, first.source.channels):
            differences.append("compressing it kept other channels")
        if differences:
            raise UserError(
                f"{other.source.path} does not fit {first.source.path}: {differences[0]}.",
                "Average checkpoints of one model.",
            )
    source = replace(first.source, classifier=_means([model.source.classifier for model in models]))
    generators = [model.generator for model in models if model.generator]
    weights = _means([model.weights for model in models])
    return replace(
        first, source=source, weights=weights, generator=average(generators) if generators else None, parts=models
    )


def _facts(model: Model) -> Iterator[tuple[str, Any]]:
    yield "the class", model.model_class.__name__
    for key, value in model.config.to_dict().items():
        if not any(free in key for free in _FREE_FIELDS):
            yield f"its {key}", value
    for name, tensor in (model.weights | model.source.classifier).items():
        yield name, list(tensor.shape)
    if model.generator:
        yield "a generator", "there"


def _means(each: Sequence[Mapping[str, Stored]]) -> dict[str, Stored]:
    return {name: replace(t, read=functools.partial(_mean, [one[name] for one in each])) for name, t in each[0].items()}


def _mean(tensors: Sequence[Stored]) -> torch.Tensor:
    total = tensors[0].read()
    if not total.is_floating_point():
        return total
    total = total.to(torch.float32, copy=True)
    for tensor in tensors[1:]:
        total += tensor.read()
    return total.div_(len(tensors))

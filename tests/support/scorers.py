"""Tiny models with an objective, beside an untouched stock copy."""

import copy

import numpy as np

from pretrain.config.experiment import ObjectiveConfig
from pretrain.models.batch import Example, PackedBatch, Targets
from pretrain.models.building import ModelSource, build_model
from pretrain.models.packed import PackedModel
from pretrain.objectives import OBJECTIVES
from pretrain.objectives.scoring import ModelWithLoss
from pretrain.tokenization.files import wordpiece
from pretrain.tokenization.tokenizer import Vocabulary
from tests.support.workspace import NO_DROPOUT, PIECES, SHAPE

VOCABULARY = Vocabulary.of(wordpiece(PIECES, True, None))
# Large first weights, so that attention is far from uniform and a wrong mask or position shows.
FIELDS = SHAPE | {"initializer_range": 0.3, "max_position_embeddings": 64}
FAMILIES = {
    "bert": NO_DROPOUT,
    "roberta": NO_DROPOUT,
    "modernbert": {"local_attention": 8, "global_attn_every_n_layers": 2},
    "megatron-bert": NO_DROPOUT,
    "deberta-v2": NO_DROPOUT,
}


def make_examples(lengths=(40, 17, 17, 9, 3), pairs=False):
    rng, examples = np.random.default_rng(0), []
    for length in lengths:
        positions = np.sort(rng.choice(length, max(1, length // 4), replace=False))
        targets = {"mlm": Targets(positions, rng.integers(5, len(PIECES), len(positions)))}
        targets |= {"nsp": Targets(np.array([0]), rng.integers(0, 2, 1))} if pairs else {}
        examples.append(Example(rng.integers(5, len(PIECES), length), targets, length // 2 if pairs else None))
    return examples


def make_model_with_loss(family, objective="mlm", kernel="sdpa", **fields):
    config = ModelSource(family, {"model_type": family} | FIELDS | FAMILIES[family] | fields).config({}, VOCABULARY)
    stock = build_model(OBJECTIVES[objective].head_class.model_class(config), config, seed=0)
    untouched = copy.deepcopy(stock)
    model_with_loss = ModelWithLoss(
        PackedModel(stock, VOCABULARY, kernel), OBJECTIVES[objective](ObjectiveConfig(), VOCABULARY, 64)
    )
    return model_with_loss, untouched


def mean_loss(model_with_loss, examples):
    batch = PackedBatch.of(examples, model_with_loss.objective.terms)
    losses, _ = model_with_loss(batch, False)
    return sum(loss / len(targets.labels) for loss, targets in zip(losses, batch.targets.values(), strict=True))

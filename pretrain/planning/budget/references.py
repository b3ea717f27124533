"""The runs that proposals rest on, and the shapes that they choose from. docs/planning.md says what each one is."""

import functools

from pretrain.config.experiment import Experiment
from pretrain.planning.budget.point import Point, Shape

RECIPES = ("cpu_30min", "cpu_2h")
"""Those that were tuned and trained with pretrain. Each has a ModernBERT preset, and a length in steps or tokens."""

MOST_EPOCHS_FOR_SIZE = 40
"""Further epochs do not earn a larger model. This is a rule of thumb: BERT trained for about as many."""
MOST_EPOCHS = 1000
"""The winners of BabyLM trained 24M to 30M parameters for about as many, on 10M words."""
MOST_EPOCHS_TO_ADAPT = 100
"""Those of task-adaptive pretraining (Gururangan et al. 2020)."""

PLAIN_SCHEDULE = {"name": "wsd", "warmup": 0.05, "decay": 0.4}
"""For a run whose own schedule is spread over phases."""

_LADDER = (
    Shape("modernbert-tiny"),
    Shape.of("modernbert-tiny", 4, 128, 192),
    Shape("modernbert-mini"),
    Shape.of("modernbert-mini", 4, 256, 384),
    Shape("ettin-17m"),
    Shape.of("ettin-17m", 8, 320, 480),
    Shape("ettin-32m"),
    Shape.of("ettin-68m", 12, 512, 768),
    Shape("ettin-68m"),
    Shape.of("modernbert-base", 16, 640, 960),
    Shape("modernbert-base"),
    Shape.of("modernbert-large", 24, 896, 1792),
    Shape("modernbert-large"),
)


def _published() -> list[Point]:
    cramming = {
        "model": {"name": "modernbert-base", "overrides": {"num_hidden_layers": 16, "intermediate_size": 1536}},
        "tokenizer": {"vocab_size": 32768, "lowercase": True},
        "data": {"max_length": 128},
        "objective": {"mask_rate": 0.15},
        "batch": {"sequences": 4096},
        "optimizer": {"name": "adamw", "lr": 1e-3, "betas": [0.9, 0.98], "weight_decay": 0.01},
        "schedule": {"name": "linear", "warmup": 0.5},
        "tokens": "7.5B",  # not published: what our assumed MFU makes of its A6000's peak of 13 exaFLOP a day
    }
    stable = {"name": "stable_adamw", "betas": [0.9, 0.98], "weight_decay": 1e-5, "independent_decay": True}
    modernbert = {
        "model": {"name": "modernbert-base"},
        "tokenizer": {"vocab_size": 50368},
        "data": {"max_length": 1024},
        "objective": {"mask_rate": 0.3},
        "batch": {"sequences": 4608},
        "optimizer": stable | {"lr": 8e-4},
        "schedule": PLAIN_SCHEDULE | {"decay": 0.15},  # in place of its last two phases
        "tokens": "2019B",
    }
    ettin = modernbert | {"model": {"name": "modernbert-large"}, "optimizer": stable | {"lr": 5e-4}, "tokens": "2000B"}
    rows: dict[str, tuple[dict, str]] = {
        "Cramming": (cramming, "Geiping and Goldstein 2022, a day on one GPU"),
        "ModernBERT-base": (modernbert, "the configs in AnswerDotAI/ModernBERT"),
        "Ettin-400M": (ettin, "the configs in JHU-CLSP/ettin-encoder-vs-decoder"),
    }
    return [Point.of(name, Experiment(**settings), source) for name, (settings, source) in rows.items()]


@functools.cache
def points() -> list[Point]:
    """By compute."""
    return sorted([*map(Point.of_recipe, RECIPES), *_published()], key=lambda point: point.flops)


def ladder() -> list[Shape]:
    """By size, with the shapes of the points."""
    by_size = {shape.size: shape for shape in (*_LADDER, *(point.shape for point in points()))}
    return [by_size[size] for size in sorted(by_size)]

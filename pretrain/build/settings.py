"""Completing an experiment from its DeepSpeed JSON and the defaults."""

from dataclasses import dataclass

import torch

from pretrain.build.intervals import Intervals
from pretrain.build.length import fixed_length
from pretrain.config.experiment import Experiment
from pretrain.config.validation import validate
from pretrain.distributed import Ranks
from pretrain.engine.json_merge import gives_batch_per_rank
from pretrain.engine.schedules import make_schedule
from pretrain.engine.settings import EngineSettings, resolve_settings
from pretrain.metrics.trackers import require_libraries
from pretrain.models.optimized.compiling import check_compiling
from pretrain.objectives import objective_of
from pretrain.runs.settings import shared_settings
from pretrain.storage.shipped import installation


@dataclass(frozen=True)
class Settings:
    experiment: Experiment
    """With the JSON's values and the defaults filled in."""
    engine: EngineSettings
    batch_follows_ranks: bool
    """Whether the JSON gives a batch for each rank, so that the global batch changes with their number."""


def resolve(experiment: Experiment, ranks: Ranks, fastest: torch.dtype | None = None) -> Settings:
    """It does not communicate, so a plan can call it for ranks and a `fastest` precision that exist on paper."""
    resolved, engine = resolve_settings(experiment, ranks, fastest)
    resolved.data.max_length = fixed_length(resolved.data.max_length, objective_of(resolved.objective))
    validate(resolved)
    make_schedule(resolved, engine.json_file, Intervals.of(resolved, 1).length, 1)
    has_own_batch = bool(experiment.batch.sequences or experiment.batch.tokens)
    return Settings(resolved, engine, not has_own_batch and gives_batch_per_rank(engine.json_file))


def agree_on_settings(experiment: Experiment, ranks: Ranks) -> Settings:
    """Resolve the settings on every rank, and refuse ranks whose code or settings differ."""
    ranks.require_same(installation(), "Install the same code and packages on every host.")
    with ranks.together():
        settings = resolve(experiment, ranks)
        engine, compresses = settings.engine, bool(experiment.compress.width)
        if ranks.is_main:
            require_libraries(settings.experiment.tracking)  # the JSON may name a tracker
        if experiment.model.compile:
            check_compiling(ranks.device, engine.stage, engine.activation_checkpointing, compresses)
    ranks.require_same(shared_settings(settings.experiment, engine), "Give every host the same files and flags.")
    return settings

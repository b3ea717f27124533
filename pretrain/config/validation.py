"""Refusing settings that are out of range or contradict each other, before any work."""

import re
from collections.abc import Container
from operator import attrgetter
from typing import Any

from pretrain.config.config_file import recorded_settings
from pretrain.config.experiment import BatchConfig, CompressConfig, Experiment, as_list
from pretrain.config.limits import check_limits
from pretrain.config.objective_settings import BUILTIN, EMBEDDING_KEYS, idle_keys, refuse_keys, unused_keys
from pretrain.config.phases import ALTERNATIVES, LENGTH, phases_of
from pretrain.config.ranges import check_ranges
from pretrain.errors import UserError

_DURATIONS = "schedule.warmup schedule.decay batch.ramp compress.every checkpoint.every checkpoint.keep_every".split()
_DURATIONS += ["log_every", "eval_every"]


def validate(experiment: Experiment) -> None:
    if experiment.phases:
        _validate_phases(experiment)
    for phase in phases_of(experiment):
        with phase.naming_errors():
            _validate_settings(phase.experiment)


def _validate_phases(experiment: Experiment) -> None:
    shared = [key for key in LENGTH if getattr(experiment, key) is not None]
    without_length = [entry["name"] for entry in experiment.phases if all(entry.get(key) is None for key in LENGTH)]
    if without_length and not shared:
        raise UserError(f"Phase {without_length[0]} has no length.", "Give it steps, epochs or tokens.")
    if shared and not without_length:
        key, first = shared[0], experiment.phases[0]["name"]
        raise UserError(
            f"{key} is set, but every phase has a length of its own.",
            f"Unset it with `--{key} null`. `--phases.{first}.{key}` sets the length of one phase.",
        )
    if experiment.compress.width:
        raise UserError("compress.width cannot be combined with phases.", "Compress the model in a run of its own.")
    objectives = [phase.experiment.objective for phase in phases_of(experiment)]
    if experiment.teacher.name and all(objective.name != "distill" for objective in objectives):
        raise UserError("teacher.name is set, but no phase learns from it.", "Give one `objective: {name: distill}`.")
    for key in EMBEDDING_KEYS:  # an unset one is inherited from the last checkpoint
        if len({getattr(objective, key) for objective in objectives if objective.name == "contrastive"}) > 1:
            raise UserError(f"objective.{key} differs between the contrastive phases.", "Give all of them the same.")


def _validate_settings(experiment: Experiment) -> None:
    check_ranges(experiment)
    check_limits(experiment)
    refuse_keys(experiment.objective, unused_keys(experiment.objective.name))
    for keys in ALTERNATIVES:
        if len(given := [key for key in keys if attrgetter(key)(experiment) is not None]) > 1:
            raise UserError(f"Both {given[0]} and {given[1]} are set.", f"Keep one: `--{given[0]} null` unsets it.")
    check_batch_holds(experiment.batch, experiment.data.max_length or 1)
    entries = len(as_list(experiment.data.train))
    if (weights := experiment.data.weights) is not None and len(weights) != entries:
        raise UserError(f"data.weights has {len(weights)} numbers, and data.train {entries} entries.", "Give one each.")
    if experiment.tokenizer.target and experiment.objective.name != "mt":
        raise UserError("tokenizer.target is set, but only translation has a use for it.", "Set objective.name: mt.")
    for key in ("objective.segmenter", "data.words_column"):
        if attrgetter(key)(experiment) and experiment.objective.masking != "word":
            raise UserError(f"{key} is set, but masking is not by word.", "Set objective.masking: word.")
    if experiment.objective.mask_share + experiment.objective.random_share > 1 + 1e-9:
        raise UserError("objective.mask_share and objective.random_share add up to more than 1.", "Lower one.")
    _validate_compression(experiment)
    _validate_contrastive(experiment)
    _validate_distillation(experiment)
    _refuse_idle_keys(experiment)
    _refuse_ambiguous_durations(experiment)
    if experiment.checkpoint.keep_best and not experiment.eval_every:
        raise UserError("checkpoint.keep_best needs evaluations, but eval_every is 0.", "Set eval_every.")
    for key in ("data.probe", "data.minimal_pairs", "data.similarity", "data.retrieval"):
        if attrgetter(key)(experiment) and not experiment.eval_every:
            raise UserError(f"{key} runs with each evaluation, but eval_every is 0.", "Set eval_every.")
    if experiment.start.restore != "weights" and not experiment.start.checkpoint:
        raise UserError(f"start.restore is {experiment.start.restore}, but from what?", "Set start.checkpoint.")


def check_batch_holds(batch: BatchConfig, max_length: int) -> None:
    for key, value in (("batch.tokens", batch.tokens), ("batch.micro_tokens", batch.micro_tokens)):
        if value is not None and value < max_length:
            raise UserError(f"{key} is {value}.", f"It must be at least data.max_length, {max_length}.")


def check_batch_holds_two_pairs(experiment: Experiment, max_length: int) -> None:
    if experiment.objective.name == "contrastive" and (tokens := experiment.batch.tokens) and tokens < 4 * max_length:
        problem = f"batch.tokens is {tokens}, but a query's negatives are the other pairs of its batch."
        raise UserError(problem, f"It must be at least {4 * max_length}, for two pairs of data.max_length.")


def refuse_idle(experiment: Experiment, key: str, cause: str, instead: str, usual: Container[Any] = ()) -> None:
    """For a key that has no effect. Its `usual` values are accepted, because a run's config.yaml lists them."""
    value = attrgetter(key)(experiment)
    if value == attrgetter(key)(Experiment()) or value in usual:
        return
    if recorded_settings(experiment.output).get(key) != value:
        raise UserError(f"{key} is {value}, but has no effect {cause}.", f"Unset it with `--{key} null`, or {instead}.")


def _refuse_idle_keys(experiment: Experiment) -> None:
    objective = experiment.objective
    usual_masking = "span" if objective.name in ("t5", "bart") else "token"
    for key, cause in idle_keys(objective).items():
        refuse_idle(experiment, f"objective.{key}", f"with {cause}", "change that")
    if not experiment.batch.ramp:
        refuse_idle(experiment, "batch.ramp_from", "without a ramp", "set batch.ramp")
    if not experiment.data.minimal_pairs:
        refuse_idle(experiment, "data.pairs_per_set", "without minimal pairs", "set data.minimal_pairs")
    if objective.join_documents:
        refuse_idle(experiment, "objective.short_seq_prob", "on joined documents", "do not join them", [0])
    if not experiment.guard.spike:
        refuse_idle(experiment, "guard.max_rollbacks", "unless spikes are rolled back", "set guard.spike")
    if objective.name in BUILTIN and (objective.masking or usual_masking) != "span":
        for key in ("objective.span_prob", "objective.longest_span"):
            refuse_idle(experiment, key, "unless spans are masked", "set objective.masking: span")


def _refuse_ambiguous_durations(experiment: Experiment) -> None:
    """1.0 reads as the fraction after 0.9, and as one step. A run that has started with it keeps the step."""
    for key in _DURATIONS:
        if re.fullmatch(r"1\.0+", str(attrgetter(key)(experiment))) and not recorded_settings(experiment.output):
            raise UserError(f"{key} is 1.0, which may be the whole run or one step.", "Write 100% or 1.")


def _validate_contrastive(experiment: Experiment) -> None:
    objective, batch, data = experiment.objective, experiment.batch, experiment.data
    if objective.name == "contrastive" and batch.sequences == 1:
        raise UserError("batch.sequences is 1, but a query's negatives are the other pairs of its batch.", "Raise it.")
    if objective.one_source_per_batch and not (data.weights or data.temperature):
        remedy = "Set data.weights, or data.temperature: 1 to draw each entry of data.train by its size."
        raise UserError("objective.one_source_per_batch is set, but data.train is one source.", remedy)
    if objective.one_source_per_batch and (not batch.sequences or batch.ramp):
        remedy = "Set batch.sequences, and leave out batch.tokens and batch.ramp."
        raise UserError("objective.one_source_per_batch needs batches of a fixed number of pairs.", remedy)


def _validate_distillation(experiment: Experiment) -> None:
    objective, teacher, layers = experiment.objective, experiment.teacher, experiment.model.layers
    if objective.name == "distill" and not teacher.name:
        raise UserError("objective.name is distill, but from which model?", "Set teacher.name.")
    if teacher.name and objective.name != "distill":
        raise UserError(f"teacher.name is set, but {objective.name} has no teacher.", "Set objective.name: distill.")
    if objective.distillation != "relations":
        refuse_idle(experiment, "teacher.layer", "unless relations are learnt", "set objective.distillation: relations")
    elif experiment.model.compile:
        raise UserError("Attention relations cannot be read from compiled layers.", "Turn off model.compile.")
    if layers is not None and (not layers or min(layers) < 0 or layers != sorted(set(layers))):
        raise UserError(f"model.layers is {layers}.", "List different layers in ascending order, counted from 0.")


def _validate_compression(experiment: Experiment) -> None:
    compress = experiment.compress
    changed = [key for key, default in vars(CompressConfig()).items() if getattr(compress, key) != default]
    if changed and compress.width is None:
        raise UserError(f"compress.{changed[0]} is set, but compress.width is not.", "Set it to the final hidden size.")
    if compress.width and (name := experiment.objective.name) in ("contrastive", "distill"):
        raise UserError(f"compress.width cannot be combined with {name}.", "Compress the model in a run of its own.")
    if compress.lr and experiment.optimizer.lr == 0:
        raise UserError(
            "compress.lr is set, but it follows the schedule of optimizer.lr, which is 0.",
            "Leave optimizer.lr out, and set compress.compactors_only: true.",
        )
    if compress.compactors_only and compress.lr == 0:
        raise UserError("compress.compactors_only is set and compress.lr is 0, so nothing would train.", "Raise it.")

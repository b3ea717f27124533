"""Timing a few steps of a proposed run on this machine, through the real training loop."""

import io
import logging
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from pretrain.config.experiment import (
    BatchConfig,
    CheckpointConfig,
    DataConfig,
    Experiment,
    GuardConfig,
    ScheduleConfig,
    TokenizerConfig,
    TrackingConfig,
)
from pretrain.engine.settings import DTYPE_NAMES
from pretrain.metrics.callback import Callback
from pretrain.models.given import GivenModel
from pretrain.objectives.builtin.lm import is_causal_only_here
from pretrain.planning.costs import Step
from pretrain.planning.host_time import write_made_up_text
from pretrain.tokenization.tokenizer import save_tokenizer
from pretrain.training.run import run_experiment

_WARM_STEPS = 3
_TIMED_SECONDS = 6
_FEWEST_STEPS, _MOST_STEPS = 4, 100
_LONGEST_STEP_SECONDS = 2
"""Of a longer step, a part is timed."""
_FEWEST_TOKENS = 2048
_IN_THE_EXPERIMENT = """
    train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps optimizer scheduler wandb
""".split()
"""Entries of a DeepSpeed JSON whose values the experiment has by now."""
_FOR_EXTRA_SCORES = """
    probe minimal_pairs pairs_per_set similarity retrieval format encoding quoting skip_bad_records
""".split()


@dataclass(frozen=True)
class Timing:
    """In seconds."""

    step: float
    """Without communication."""
    start: float
    """From the call of `train` to steps of the usual speed."""
    pause: float
    """For a checkpoint, the export and what `has_extra_scores` looks for."""


@dataclass
class Timer:
    """It times each kind of step once, however often a plan asks."""

    model: GivenModel | None
    slowest: float
    """A step that is estimated to take more seconds is not worth timing."""
    asked: list[Timing] = field(default_factory=list)
    _known: dict[str, Timing] = field(default_factory=dict)

    def __call__(self, step: Step, scratch: Path) -> float:
        one = step.experiment
        key = repr([one.model, one.tokenizer, one.objective, one.data.max_length, step.tokens, one.optimizer.name])
        key += step.settings.describe()
        if key not in self._known:
            is_hopeless, estimate = step.estimated_seconds > self.slowest, Timing(step.estimated_seconds, 0, 0)
            self._known[key] = estimate if is_hopeless else time_steps(step, self.model, scratch)
        self.asked.append(self._known[key])
        return self._known[key].step


def has_extra_scores(data: DataConfig) -> bool:
    """Whether an evaluation does more than compute the validation loss."""
    return bool(data.probe or data.minimal_pairs or data.similarity or data.retrieval)


class _Lines(Callback):
    def __init__(self) -> None:
        self.lines: list[Mapping[str, float]] = []

    def on_log(self, metrics: Mapping[str, float]) -> None:
        self.lines.append(metrics)


def time_steps(step: Step, model: GivenModel | None, scratch: Path) -> Timing:
    """Of one process. It has one GPU's share of the batch, or all the cores and all the batch."""
    ranks, length = step.machine.ranks, step.survey.inputs.objective.max_length
    own = step.tokens / (ranks.size if ranks.device.type == "cuda" else 1)
    tokens = min(own, max(_FEWEST_TOKENS, step.micro_tokens / 2, own * _LONGEST_STEP_SECONDS / step.estimated_seconds))
    count = math.ceil(np.clip(_TIMED_SECONDS * own / tokens / step.estimated_seconds, _FEWEST_STEPS, _MOST_STEPS))
    steps, recorder = _WARM_STEPS + count, _Lines()
    experiment = _trial(step, max(math.ceil(tokens), length), steps, scratch)
    if is_causal_only_here(experiment.objective.name, step.survey.inputs.config.model_type):
        experiment = _ending_masked(experiment)
    began = time.time()
    with _silence():
        run_experiment(experiment, [recorder], given_model=model)
    ended, warm, last = time.time(), recorder.lines[_WARM_STEPS - 1], recorder.lines[steps - 1]
    updating = sum(line["optimizer_seconds"] for line in recorder.lines[_WARM_STEPS:steps])
    per_token = (last["time"] - warm["time"] - updating) / (last["tokens"] - warm["tokens"])
    return Timing(own * per_token + updating / count, warm["time"] - began, ended - last["time"])


def _trial(step: Step, tokens: int, steps: int, scratch: Path) -> Experiment:
    """The same model on made-up text, since the corpus may not be tokenized yet."""
    one, inputs, engine = step.experiment, step.survey.inputs, step.settings
    model, tokenizer, text = one.model, one.tokenizer, scratch / "timed.jsonl"
    write_made_up_text(inputs, text, step.survey.mean_length)
    is_trained = inputs.source.is_trained or one.start.checkpoint
    if tokenizer.replace or not is_trained:
        save_tokenizer(inputs.tokenizer, scratch / "tokenizer")
        tokenizer = TokenizerConfig(name=str(scratch / "tokenizer"), replace=tokenizer.replace)
    if not is_trained:  # a sample yields fewer pieces than the corpus will
        model = replace(model, overrides=model.overrides | {"vocab_size": inputs.config.vocab_size})
    entries = {key: value for key, value in engine.json_file.entries.items() if key not in _IN_THE_EXPERIMENT}
    entries["zero_optimization"] = entries.get("zero_optimization", {}) | {"stage": engine.stage}
    if engine.dtype != torch.float32 and "torch_autocast" not in entries:
        entries[DTYPE_NAMES[engine.dtype]] = entries.get(DTYPE_NAMES[engine.dtype], {}) | {"enabled": True}
    length = inputs.objective.max_length
    scoring = {key: getattr(one.data, key) for key in _FOR_EXTRA_SCORES}
    data = DataConfig(train=str(text), holdout=0.0, max_length=length, cache=str(scratch / "cache"), **scoring)
    return replace(
        one,
        output=str(scratch / "timed"),
        model=model,
        tokenizer=replace(tokenizer, learn_words=0),
        data=data,
        batch=BatchConfig(tokens=tokens, micro_tokens=max(step.micro_tokens + length, one.batch.micro_tokens or 0)),
        schedule=ScheduleConfig(name="linear", warmup=0.5),
        steps=steps,
        epochs=None,
        tokens=None,
        time_limit=None,
        log_every=1,
        eval_every=steps if one.eval_every and has_extra_scores(data) else 0,
        profile=0,
        checkpoint=CheckpointConfig(background=False),
        guard=GuardConfig(max_skipped=steps + 1),
        tracking=TrackingConfig(),
        deepspeed=entries,
        device="cuda" if step.machine.ranks.device.type == "cuda" else "cpu",
    )


def _ending_masked(trial: Experiment) -> Experiment:
    """A run must not end with causal attention that transformers cannot load."""
    unscored = dict.fromkeys(["probe", "minimal_pairs", "pairs_per_set", "similarity", "retrieval"])
    masked = {"name": "masked", "steps": 1, "objective": {"name": "mlm"}, "data": unscored}
    return replace(trial, steps=None, phases=[{"name": "timed", "steps": trial.steps}, masked])


@contextmanager
def _silence() -> Iterator[None]:
    """What a run says about made-up text would mislead."""
    former = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(former)

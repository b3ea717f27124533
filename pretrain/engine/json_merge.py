"""Filling an experiment's unset keys from the DeepSpeed JSON, then from the defaults."""

import copy
import math
from typing import Any

from pretrain.config.experiment import DEFAULT_LENGTH, Experiment
from pretrain.config.limits import LIMITS, MOST_ACCUMULATION
from pretrain.config.values import like, spelled_as
from pretrain.engine.deepspeed_json import DeepSpeedJson
from pretrain.errors import suggest
from pretrain.models.learning_rate import default_learning_rate

DEEPSPEED_SCHEDULES = {"WarmupLR": "constant_with_warmup", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
"""DeepSpeed's schedulers, each with our schedule of the same shape, which an experiment may name alongside it."""

_KEEP_ONE = 'Remove one, or write "auto".'
_DEFAULTS = {
    "optimizer.name": "adamw",
    "optimizer.betas": [0.9, 0.999],
    "optimizer.eps": 1e-6,
    "optimizer.weight_decay": 0.01,
    "schedule.name": "linear",
    "schedule.warmup": 0.06,
    "checkpoint.keep": 3,
    "checkpoint.keep_every": 0,
    "checkpoint.keep_best": False,
}
_DEEPSPEED_DEFAULTS = {"optimizer.eps": 1e-8, "optimizer.weight_decay": 0.0}
_OPTIMIZER_TYPES = {"adam": "adamw", "adamw": "adamw", "lamb": "lamb", "muon": "muon", "sgd": "sgd"}
_OPTIMIZER_PARAMS = """
    lr betas eps weight_decay momentum adam_w_mode torch_adam bias_correction max_coeff min_coeff fused
""".split()


def merge_json(original: Experiment, json_file: DeepSpeedJson, num_ranks: int) -> Experiment:
    """A copy of the experiment with its unset keys filled in."""
    experiment = take_from_json(original, json_file, num_ranks)
    merger = _Merger(experiment, json_file)
    for key, value in _DEFAULTS.items():
        merger.default(key, value)
    merger.default("optimizer.lr", default_learning_rate(experiment))
    if experiment.batch.tokens is None:
        merger.default("batch.sequences", 32)
    if experiment.steps is None and experiment.tokens is None:
        merger.default("epochs", 1)
    return experiment


def take_from_json(original: Experiment, json_file: DeepSpeedJson, num_ranks: int) -> Experiment:
    """A copy of the experiment with the keys that the JSON sets."""
    experiment = copy.deepcopy(original)
    merger = _Merger(experiment, json_file)
    merger.take_batch(num_ranks)
    if "optimizer" in json_file.entries:
        merger.take_optimizer()
    if "scheduler" in json_file.entries:
        merger.take_scheduler()
    if json_file.flag("wandb.enabled"):
        merger.take_wandb()
    return experiment


def filled_in(key: str) -> list[Any]:
    """The values that a key gets when nothing sets it."""
    return [defaults[key] for defaults in (_DEFAULTS, _DEEPSPEED_DEFAULTS) if key in defaults]


def gives_batch_per_rank(json_file: DeepSpeedJson) -> bool:
    return bool(json_file.get("train_micro_batch_size_per_gpu") and not json_file.get("train_batch_size"))


def accumulation(experiment: Experiment, json_file: DeepSpeedJson, num_ranks: int) -> int | None:
    """Micro-batches per rank and step, if the JSON decides them."""
    steps = json_file.number("gradient_accumulation_steps", least=1, whole=True, most=MOST_ACCUMULATION)
    micro = json_file.number("train_micro_batch_size_per_gpu", least=1, whole=True)
    if steps and experiment.batch.micro_tokens:
        raise json_file.error(
            "gradient_accumulation_steps",
            f"is {steps}, but the experiment sets batch.micro_tokens: {experiment.batch.micro_tokens}.",
            'Both decide the micro-batches. Remove one, or write "auto".',
        )
    if steps or not micro or experiment.batch.micro_tokens:
        return steps
    batch, length = experiment.batch, experiment.data.max_length or DEFAULT_LENGTH
    return math.ceil((batch.sequences or (batch.tokens or 1) / length) / (micro * num_ranks))


class _Merger:
    def __init__(self, experiment: Experiment, json_file: DeepSpeedJson) -> None:
        self._experiment, self._json = experiment, json_file
        self._origins: dict[str, str] = {}

    def default(self, key: str, value: Any) -> None:
        if getattr(*self._section_and_name(key)) is None:
            setattr(*self._section_and_name(key), value)

    def take(self, key: str, json_key: str, value: Any) -> None:
        if value is None:
            return
        self.default(key, value)
        if (current := getattr(*self._section_and_name(key))) != value:
            origin = self._origins.get(key, f"the experiment's {key}")
            raise self._json.error(json_key, f"gives {value}, but {origin} is {current}.", _KEEP_ONE)
        self._origins.setdefault(key, f"its {json_key}")

    def take_batch(self, num_ranks: int) -> None:
        json_file, batch = self._json, self._experiment.batch
        total, micro, steps = (
            json_file.number(key, least=1, whole=True, most=LIMITS["batch.sequences"])
            for key in ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
        )
        is_unset = total is None and batch.sequences is None and batch.tokens is None
        sizes = {"train_batch_size": total}
        if micro and (steps or is_unset):
            product = f"train_micro_batch_size_per_gpu x gradient_accumulation_steps x {num_ranks} ranks"
            sizes[product] = micro * (steps or 1) * num_ranks
        for json_key, size in sizes.items():
            if size and batch.tokens is not None:
                problem = f"gives {size} sequences, but the experiment's batch.tokens is {batch.tokens}."
                raise json_file.error(json_key, problem, _KEEP_ONE)
            self.take("batch.sequences", json_key, size)

    def take_optimizer(self) -> None:
        json_file = self._json
        kind = str(json_file.get("optimizer.type", "")).lower()
        if kind not in _OPTIMIZER_TYPES:
            raise json_file.error("optimizer.type", f"is {kind!r}.", "Use Adam, AdamW, Lamb, Muon or SGD.")
        for name, value in json_file.get("optimizer.params", {}).items():
            if name not in _OPTIMIZER_PARAMS and value:
                raise json_file.error(f"optimizer.params.{name}", "is not supported.", suggest(name, _OPTIMIZER_PARAMS))
        name = _OPTIMIZER_TYPES[kind]
        if kind == "adam" and not json_file.flag("optimizer.params.adam_w_mode", True):
            name = "adam"
        if not json_file.flag("optimizer.params.bias_correction", True):
            if name not in ("adamw", "lamb"):
                raise json_file.error("optimizer.params.bias_correction", f"cannot be off for {name}.", "Remove it.")
            name = "bertadam" if name == "adamw" else name
        self.take("optimizer.name", "optimizer.type", name)
        betas = json_file.get("optimizer.params.betas")
        betas = [like(0.0, beta) for beta in betas] if isinstance(betas, list) else betas
        if betas is not None and not (isinstance(betas, list) and all(isinstance(b, int | float) for b in betas)):
            raise json_file.error("optimizer.params.betas", f"is {betas!r}.", "Give two numbers, as in [0.9, 0.999].")
        self.take("optimizer.betas", "optimizer.params.betas", betas)
        # Under DeepSpeed, such a schedule replaces the optimizer's current learning rate.
        is_replaced = self._json.get("scheduler.params.warmup_max_lr") is not None
        for name in ("eps", "weight_decay", "momentum", *([] if is_replaced else ["lr"])):
            self.take(f"optimizer.{name}", f"optimizer.params.{name}", json_file.number(f"optimizer.params.{name}"))
        for key, deepspeed_default in _DEEPSPEED_DEFAULTS.items():
            if key.replace(".", ".params.") not in json_file.automatic:
                self.default(key, deepspeed_default)

    def take_scheduler(self) -> None:
        json_file, experiment = self._json, self._experiment
        kind = str(json_file.get("scheduler.type"))
        kind = spelled_as(kind, DEEPSPEED_SCHEDULES) or kind
        if kind not in DEEPSPEED_SCHEDULES:
            raise json_file.error(
                "scheduler.type", f"is {kind!r}.", f"Use {', '.join(DEEPSPEED_SCHEDULES)}, or schedule.name."
            )
        if experiment.schedule.name == DEEPSPEED_SCHEDULES[kind]:
            experiment.schedule.name = None
        self.take("schedule.name", "scheduler.type", kind)
        for key, name in (("optimizer.lr", "warmup_max_lr"), ("schedule.warmup", "warmup_num_steps")):
            self.take(key, f"scheduler.params.{name}", json_file.number(f"scheduler.params.{name}"))
        if "scheduler.params.warmup_num_steps" not in json_file.automatic:
            self.default("schedule.warmup", 1000)
        total = json_file.number("scheduler.params.total_num_steps", least=1, whole=True)
        if total and (experiment.epochs is not None or experiment.tokens is not None):
            problem = f"is {total}, but the experiment sets {'epochs' if experiment.tokens is None else 'tokens'}."
            raise json_file.error("scheduler.params.total_num_steps", problem, _KEEP_ONE)
        self.take("steps", "scheduler.params.total_num_steps", total)

    def take_wandb(self) -> None:
        own_team, _, own_project = (self._experiment.tracking.wandb or "").rpartition("/")
        team = self._json.get("wandb.team") or own_team
        project = self._json.get("wandb.project") or own_project or "deepspeed"  # DeepSpeed's default
        self.take("tracking.wandb", "wandb", f"{team}/{project}" if team else str(project))

    def _section_and_name(self, key: str) -> tuple[Any, str]:
        section, _, name = key.rpartition(".")
        return getattr(self._experiment, section) if section else self._experiment, name

"""A task with labelled files: the first seed chooses the learning rate on validation data, and the others follow."""

import copy
import functools
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from pretrain.build.data import learn_classes, load_eval_sets
from pretrain.build.inputs import resolve_inputs
from pretrain.build.job import check_experiment
from pretrain.build.starting_point import find_start
from pretrain.config.experiment import AUTO, Experiment, TokenizerConfig
from pretrain.config.layers import set_key
from pretrain.config.limits import LIMITS, MOST_SEEDS
from pretrain.data.cleaning import Cleaning
from pretrain.distributed.placement import is_first_rank
from pretrain.engine.deepspeed_json import DeepSpeedJson
from pretrain.errors import Diverged, RunFailed, UserError, suggest
from pretrain.evaluation.inheritance import inherit_from_run
from pretrain.evaluation.standalone import evaluate
from pretrain.finetuning.defaults import fill_defaults
from pretrain.finetuning.seeds import exported_metrics, task_of
from pretrain.finetuning.task_detection import find_task
from pretrain.models.batch import Example
from pretrain.objectives.task import Task
from pretrain.scorecards.kinds.base import (
    NAMES_FILES,
    FindRecords,
    Scoring,
    Split,
    Step,
    SuiteTask,
    deciding_settings,
    spread,
)
from pretrain.scorecards.models import Model
from pretrain.scorecards.rate_search import Rank, Search, search_among, search_around
from pretrain.scorecards.records import Metrics
from pretrain.storage.cache import digest
from pretrain.storage.run_layout import MODEL
from pretrain.training.run import check_run
from pretrain.trials.driver import joined, train_trial
from pretrain.trials.trial import Trial


@dataclass(kw_only=True)
class FineTuningTask(SuiteTask):
    train: list[str] | str = field(metadata=NAMES_FILES)
    validation: list[str] | str = field(default_factory=list, metadata=NAMES_FILES)
    test: list[str] | str = field(default_factory=list, metadata=NAMES_FILES)
    metric: str | None = None
    seeds: int = 3
    learning_rates: list[float] | None = None

    def prepare(self, split: Split) -> None:
        experiment = self.experiment
        if not 1 <= self.seeds <= MOST_SEEDS:
            raise UserError(f"seeds is {self.seeds}.", f"Give a number from 1 to {MOST_SEEDS}.")
        if not all(rate > 0 for rate in self.learning_rates or ()):
            raise UserError("learning_rates must all be above 0.", "Write them as in `[3e-5, 1e-4, 3e-4]`.")
        if split == "test" and not self.test:
            raise UserError("it has no test file.", "Name one in `test`, or add `--split validation`.")
        if not experiment.eval_every or not (self.validation or experiment.data.holdout):
            problem = "nothing would be scored to choose a learning rate."
            raise UserError(problem, "Keep eval_every above 0, and set `validation` or data.holdout.")
        contents = self.contents(split)
        self._refuse_several_splits("validation", self.validation)
        self._refuse_several_splits("test", self.test if split == "test" else [])
        if any(file in contents["train"] + contents["validation"] for file in contents["test"]):
            remedy = "Give it a file of its own. Without `validation`, a part of `train` is split off."
            raise UserError("a file of `test` is also one of `train` or `validation`.", remedy)
        experiment.data.train, experiment.data.eval = self.train, self.validation
        if experiment.objective.name == AUTO:
            experiment.objective.name = find_task(experiment.data)
        task_of(experiment.objective.name)
        if not experiment.checkpoint.keep_best and experiment.eval_every == Experiment().eval_every:
            experiment.eval_every = LIMITS["steps"]  # only the last step's scores count
        self.experiment = check_experiment(experiment)

    def contents(self, split: Split) -> dict[str, Any]:
        data = self.experiment.data
        return {
            "train": self.identities_of(self.train, "train"),
            "validation": self.identities_of(self.validation, "validation"),
            "test": self.identities_of(self.test if split == "test" else [], "test"),
            "filters": Cleaning.of(data).settings["filters"] if data.filters else None,
        }

    def scoring(self, model: Model, split: Split, find_records: FindRecords, scratch: Path) -> Scoring:
        return _FineTuning(self, model, split, find_records, scratch)

    def _refuse_several_splits(self, key: str, entries: list[str] | str) -> None:
        """Of a whole data set, `data.eval` takes the validation files or else the test files, whichever is meant."""
        if self.identities_of(entries, key) != self.identities_of(entries, "data.eval"):
            raise UserError(f"`{key}` names the files of several splits.", f"Name only the {key} files.")


class _FineTuning(Scoring):
    def __init__(
        self, task: FineTuningTask, model: Model, split: Split, find_records: FindRecords, scratch: Path
    ) -> None:
        super().__init__(task, model, split)
        self._task, self._scratch = task, scratch
        self._experiment = experiment = copy.deepcopy(model.placed_in(task.experiment))
        self._rates = [experiment.optimizer.lr] if experiment.optimizer.lr is not None else task.learning_rates
        fill_defaults(experiment, DeepSpeedJson.read(experiment.deepspeed or {}))
        if experiment.optimizer.lr is None:
            raise UserError("the DeepSpeed JSON sets the learning rate.", 'Write "auto" there, so that it can vary.')
        self._centre, self._seeds = experiment.optimizer.lr, range(experiment.seed, experiment.seed + task.seeds)
        settings = {k: v for k, v in deciding_settings(experiment).items() if k not in ("seed", "optimizer.lr")}
        self.records = find_records([model.identity, settings, self.contents | {"test": None}])
        self._search()  # which refuses a metric that the recorded scores lack

    @property
    def metric(self) -> str:
        """As in `Task.score`, it is the accuracy where the labels have no other."""
        main = task_of(self._experiment.objective.name).main_metric
        lacks_it = any(main not in metrics for metrics in self.records.scores.values() if metrics)
        return self._task.metric or ("accuracy" if lacks_it else main)

    def checks(self) -> list[Step]:
        experiment = replace(self._experiment, output=str(self._scratch / "check"))
        work = functools.partial(_check, self._task.test if self.split == "test" else [], self._task.metric)
        return [Step(self.title, experiment, True, entry="check", work=work)]

    def steps(self) -> list[Step]:
        search, scores = self._search(), self.records.scores
        if search.untried:
            return [self._training(rate, self._seeds[0]) for rate in search.untried]
        if (rate := search.best) is None:
            rates = ", ".join(f"{rate:g}" for rate in search.rates)
            raise RunFailed(f"It diverged at each learning rate: {rates}.", "Give lower ones in learning_rates.")
        # Until every seed has got through, the rate may still lose.
        if untrained := [seed for seed in self._seeds if _run(rate, seed) not in scores]:
            return [self._training(rate, seed) for seed in untrained]
        untested = [seed for seed in self._seeds if self.split == "test" and self._test_entry(rate, seed) not in scores]
        return [
            (self._testing if self.records.has_weights(_run(rate, seed)) else self._training)(rate, seed)
            for seed in untested
        ]

    def begin(self, step: Step) -> None:
        self.records.make_way(step.entry)

    def wanted_runs(self) -> set[str]:
        """Those of the best rate so far that have no test scores. Another command may have had more seeds."""
        if (rate := self._search().best) is None or not self._task.test:
            return set()
        prefix, scores = _run(rate, ""), self.records.scores
        seeds = [name.removeprefix(prefix) for name in scores if name.startswith(prefix)]
        return {_run(rate, seed) for seed in seeds if self._test_entry(rate, seed) not in scores}

    def result(self) -> dict[str, Any]:
        search = self._search()
        rate = search.best
        assert rate is not None
        validation = spread({seed: self._score(_run(rate, seed)) for seed in self._seeds})
        test = {seed: self._score(self._test_entry(rate, seed)) for seed in self._seeds if self.split == "test"}
        first = {one: self._score(_run(one, self._seeds[0])) if self._rank(one) else None for one in search.rates}
        return (spread(test) if test else validation) | {
            "lr": rate,
            "lr_search": {f"{one:g}": score for one, score in first.items()},
            "lr_at_edge": search.is_at_edge,
            "validation": validation,
        }

    def _search(self) -> Search:
        return search_among(self._rates, self._rank) if self._rates else search_around(self._centre, self._rank)

    def _rank(self, rate: float) -> Rank | None:
        """The first seed's metric, and then its loss. A rate at which any seed has diverged loses."""
        scores, names = self.records.scores, [_run(rate, seed) for seed in self._seeds]
        if any(name in scores and scores[name] is None for name in names):
            return ()
        if not (metrics := scores.get(names[0])):
            return None
        score = self._score(names[0])
        return (score if math.isfinite(score) else -math.inf, -metrics["loss"])

    def _score(self, entry: str) -> float:
        metrics = self.records.scores[entry] or {}
        _check_metric(self.metric, list(metrics))
        return metrics[self.metric]

    def _test_entry(self, rate: float, seed: int | str) -> str:
        return f"test-{digest(self.contents['test'])}-{_run(rate, seed)}"

    def _training(self, rate: float, seed: int) -> Step:
        name, optimizer = _run(rate, seed), replace(self._experiment.optimizer, lr=rate)
        experiment = replace(self._experiment, seed=seed, optimizer=optimizer, output=str(self.records.folder / name))
        return Step(f"{self.title}, lr {rate:g}, seed {seed}", experiment, True, entry=name, work=_train)

    def _testing(self, rate: float, seed: int) -> Step:
        step, work = self._training(rate, seed), functools.partial(_test, self._task.test)
        return replace(step, name=f"{step.name}, test", entry=self._test_entry(rate, seed), work=work)


def _run(rate: float, seed: int | str) -> str:
    return f"lr-{rate!r}-seed-{seed}"


def _check_metric(metric: str, known: list[str]) -> None:
    if metric not in (known := [name for name in known if name not in ("loss", "predictions")]):
        raise UserError(f"metric is {metric}, which this task does not have.", suggest(metric, known))


def _metric_names(task: Task, examples: list[Example]) -> list[str]:
    """They depend on the labels, so they are those of a model whose logits are all 0."""
    rows = sum(len(example.targets[task.terms[0]].positions) for example in examples)
    return list(task.metrics(examples, task.predictions(torch.zeros(rows, len(task.classes) or 1)).numpy()))


def _check(test: list[str] | str, metric: str | None, trial: Trial) -> Metrics:
    """It sets a run up without training it, which also tokenizes the files into the cache."""
    experiment = trial.experiment
    run = check_run(experiment)[0]
    if not (examples := run.data.eval_examples):
        raise UserError("there are too few records to split any off.", "Name a `validation` file.")
    if metric:
        assert isinstance(run.inputs.objective, Task)
        _check_metric(metric, _metric_names(run.inputs.objective, list(examples.every())))
    if test:
        experiment = replace(experiment, data=replace(experiment.data, eval=test))
        with joined(experiment) as job:
            inputs = resolve_inputs(experiment, find_start(experiment, job.ranks), job.ranks)
            load_eval_sets(learn_classes(inputs, job.ranks), job.ranks)
    return {}


def _train(trial: Trial) -> Metrics | None:
    if not (result := train_trial(trial)):
        return None
    if result.eval_loss is None and not trial.experiment.checkpoint.keep_best:
        raise Diverged("The validation loss is not finite.")
    return exported_metrics(Path(str(trial.experiment.output))) if is_first_rank() else {}


def _test(test: list[str] | str, trial: Trial) -> Metrics:
    """As `pretrain evaluate` does, it reads the file with the settings that the run has recorded."""

    def layered(inherited: dict[str, Any]) -> Experiment:
        result = Experiment()
        for key, value in (inherited | {"data.eval": test, "data.cache": trial.experiment.data.cache}).items():
            set_key(result, key, value)
        return result

    model = replace(trial.experiment.model, name=str(Path(str(trial.experiment.output), MODEL)), overrides={})
    experiment = replace(trial.experiment, model=model, tokenizer=TokenizerConfig(), output=None)
    inherit_from_run(experiment, False, layered)
    return evaluate(experiment, sample_bytes=0)[0][""]

"""`pretrain evaluate`: scoring a run, a checkpoint or any stock model on validation text and on minimal pairs."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from pretrain.build.data import learn_classes, load_data, load_eval_sets
from pretrain.build.data_files import DataFiles
from pretrain.build.earlier_run import EarlierRun
from pretrain.build.identity import is_same_split
from pretrain.build.inputs import Inputs
from pretrain.build.length import length_limit, trained_length
from pretrain.build.minimal_pairs import MinimalPair
from pretrain.build.pair_tokens import PairTokens, check_scores_sentences, is_masked_lm, tokenize_pairs
from pretrain.build.starting_point import StartingPoint
from pretrain.config.experiment import DataConfig, Experiment, ObjectiveConfig, TeacherConfig
from pretrain.config.validation import check_batch_holds
from pretrain.data.readers import format_of, read_passages
from pretrain.data.readers.base import Reading
from pretrain.data.store.bundles import is_store
from pretrain.distributed import Ranks
from pretrain.errors import UserError
from pretrain.evaluation.evaluator import Evaluator
from pretrain.evaluation.likelihood import PseudoLikelihood
from pretrain.evaluation.loading import SHORT_LENGTH, Loaded, finding_weights, load, start_evaluator
from pretrain.evaluation.minimal_pairs import Scoring, pair_metrics
from pretrain.evaluation.trained_model import run_state, trained_objective
from pretrain.models.given import GivenModel
from pretrain.objectives import OBJECTIVES, objective_of
from pretrain.objectives.examples import Examples

_NAME_THE_TEXT = "Name the text to score, as in `--data.eval validation.txt`."

log = logging.getLogger(__name__)


def evaluate(
    experiment: Experiment,
    sample_bytes: int,
    finds_objective: bool = False,
    given: GivenModel | None = None,
    pairs: Sequence[MinimalPair] = (),
    scoring: Scoring = "pll",
) -> tuple[dict[str, dict[str, float]], dict[str, Any]]:
    """The metrics of `model.name` for each validation set, and for the pairs. A single set without a name is under "".

    With `finds_objective`, the model's own head decides `objective.name`. Every rank calls this.
    """
    with finding_weights(experiment) as (experiment, start, ranks):
        with ranks.together():
            if not (experiment.data.eval or experiment.data.train):
                raise UserError("There is no text to score.", _NAME_THE_TEXT)
            if finds_objective:
                experiment.objective.name = trained_objective(start, given)
            if pairs:
                check_scores_sentences(objective_of(experiment.objective), experiment.objective.name)
        loaded = load(experiment, start, ranks, given, reads_train=not experiment.data.eval)
        tokens = _pair_tokens(pairs, loaded.inputs, start, ranks) if pairs else None
        inputs = learn_classes(loaded.inputs, ranks)
        check_batch_holds(experiment.batch, inputs.objective.max_length)
        sets = load_eval_sets(inputs, ranks) if inputs.files.eval else _runs_own_split(experiment, start, inputs, ranks)
        sizes = {f"the number of examples in data.eval {name}".strip(): len(one) for name, one in sets.items()}
        ranks.require_same(sizes, "Give every host the same data.")
        with start_evaluator(replace(loaded, inputs=inputs), ranks) as evaluator:
            of_sets = {name: _score(evaluator, inputs, name, examples, sample_bytes) for name, examples in sets.items()}
            return of_sets, pair_metrics(evaluator, tokens, scoring) if tokens else {}


def evaluate_pairs(
    experiment: Experiment, pairs: Sequence[MinimalPair], given: GivenModel | None = None, scoring: Scoring = "pll"
) -> dict[str, Any]:
    """The metrics of `model.name` for the pairs alone. Every rank calls this."""
    with pair_scoring(experiment, pairs, given) as (evaluator, tokens):
        return pair_metrics(evaluator, tokens, scoring)


@contextmanager
def pair_scoring(
    experiment: Experiment, pairs: Sequence[MinimalPair], given: GivenModel | None = None
) -> Iterator[tuple[Evaluator, PairTokens]]:
    with finding_weights(experiment) as (experiment, start, ranks):
        loaded = _load_for_pairs(experiment, start, ranks, given)
        tokens = _pair_tokens(pairs, loaded.inputs, start, ranks)
        with start_evaluator(loaded, ranks) as evaluator:
            yield evaluator, tokens


def check_scores_pairs(experiment: Experiment) -> None:
    """Only loading the model shows whether its head has weights. Every rank calls this."""
    with finding_weights(experiment) as (experiment, start, ranks):
        _load_for_pairs(experiment, start, ranks, None)


def _load_for_pairs(experiment: Experiment, start: StartingPoint, ranks: Ranks, given: GivenModel | None) -> Loaded:
    """The model decides the objective, and none of its run's data is looked at."""
    with ranks.together():
        name = state.recorded("objective.name") if (state := run_state(start)) else None
        name = name if name in OBJECTIVES else trained_objective(start, given)
        check_scores_sentences(OBJECTIVES[name], name)
    experiment.objective = ObjectiveConfig(name="mlm" if is_masked_lm(OBJECTIVES[name]) else name)
    experiment.teacher = TeacherConfig()
    experiment.data = DataConfig(cache=experiment.data.cache, max_length=SHORT_LENGTH)
    return load(experiment, start, ranks, given)


def _pair_tokens(pairs: Sequence[MinimalPair], inputs: Inputs, start: StartingPoint, ranks: Ranks) -> PairTokens:
    limit = length_limit(inputs.model_class, inputs.config)
    tokens = tokenize_pairs(pairs, inputs.tokenizer, inputs.objective, limit, ranks)
    if tokens.longest > (trained := trained_length(inputs.tokenizer, start)):
        log.warning("The longest sentence has %d tokens, but the model was trained on %d", tokens.longest, trained)
    log.info("Scoring %s minimal pairs", f"{len(pairs):,}")
    return tokens


def _runs_own_split(
    experiment: Experiment, start: StartingPoint, inputs: Inputs, ranks: Ranks
) -> Mapping[str, Examples]:
    inputs = replace(inputs, earlier=EarlierRun(run_state(start), continues=True))
    data = load_data(experiment, inputs, ranks)
    with ranks.together():
        if not data.eval_sets:
            raise UserError("The run has no validation split.", _NAME_THE_TEXT)
        if (trained := run_state(start)) and not is_same_split(trained.identity, data, experiment.data.holdout):
            raise UserError(
                "data.train or data.holdout is not as it was in the run, so the model may have seen this split.",
                _NAME_THE_TEXT,
            )
    return data.eval_sets


def _score(evaluator: Evaluator, inputs: Inputs, name: str, examples: Examples, sample_bytes: int) -> dict[str, float]:
    log.info("Scoring %s sequences%s", f"{len(examples):,}", f" of {name}" * bool(name))
    output, objective = evaluator.run(examples), inputs.objective
    if not any(output.scores.counts):
        raise UserError(f"The validation text {name}".strip() + " has nothing to predict.", "Give other text.")
    metrics = evaluator.metrics(output) | {"predictions": int(output.scores.counts[0])}
    if sample_bytes and is_masked_lm(type(objective)):
        likelihood, texts = PseudoLikelihood(evaluator, inputs, sample_bytes), real_text(inputs.files, name)
        metrics |= likelihood.of_text(texts) if texts else likelihood.of_examples(examples)
    return metrics


def real_text(found: DataFiles, name: str) -> Iterator[str] | None:
    """None if the set is a split of data.train, or if any of its files is tokenized already."""
    files = found.eval[name].files if name in found.eval else []
    readings = [Reading(file.local(found.cache), found.options, str(file)) for file in files if not is_store(file)]
    if not files or len(readings) < len(files) or not all(format_of(reading).passages for reading in readings):
        return None
    return (passage.text for reading in readings for passage in read_passages(reading))
